"""Sending several shots of one scene in mosaic, without giving the scene away.

Tiles of a shifted shot would span the first shot's gaps. So a later shot is lined up with the
first, and is cut at the same places of the scene.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.photos.recent import RecentScenes, Scene
from veilvit_shared.photos.scenes import THUMBNAIL, Floats, Poses, detail, fingerprint

_ALIKE, _LATEST = 4, 2  # recent scenes that a photo is compared with
_REFINED = 2  # of those
_FURTHEST_SHIFT = 0.45
_TILTS = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in np.radians(range(-10, 11, 5))]
_POSES = np.array(
    [zoom * np.array(tilt) for zoom in (1, 0.9, 1.11) for tilt in _TILTS]
    + [zoom * np.eye(2) for zoom in (0.8, 1.25)]
)
_LEAST_COVERED = 0.75  # of the first shot's frame; the rest is mirrored from the edge
_LEAST_PARTS_IN_PLACE, _MOST_STRAY_PARTS = 8, 2  # of 49
_JITTER = 0.75  # pixels
_ADVICE = "Send a shot that is nearer to the earlier one, or one of another scene."


class BurstGuard:
    """It remembers scenes in the folder `home`, or without one only while it lives."""

    def __init__(self, cipher: Mosaic, home: Path | None) -> None:
        # Models that share a secret and a tiling send a photo alike, so they share a memory.
        identity = cipher.key.secret + cipher.tiling.model_dump_json(include={"image_size", "cell"})
        name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._cipher = cipher
        self.recent = RecentScenes(home and home / "recent" / f"{name}.db", cipher.key.secret)

    def encrypt(self, image: Pixels) -> Pixels:
        """As `Mosaic.encrypt`, for one image. One that can't be lined up raises PhotoError."""
        seed, own = self._cipher.seed(image), fingerprint(read_photo(image, THUMBNAIL))
        with self.recent.locked():
            known = self.recent.touch(seed)
            scenes = [] if known else self.recent.candidates(own.colours, _ALIKE, _LATEST)
            if found := _first_shot(own.grey, scenes, self._cipher.tiling.grid):
                self.recent.touch(found.scene.seed)
                image = _lined_up(image, found.sources, self._cipher.tiling, seed)
                # Pictures that differ must not share an order, which would make them one puzzle.
                seed = found.scene.seed if found.unchanged else seed
            elif not known:
                self.recent.add(seed, own)
        return self._cipher.encrypt(image[None], seed)[0]


class _Match(NamedTuple):
    scene: Scene
    sources: Floats  # from the scene's places to the photo's
    unchanged: bool


def _first_shot(grey: Pixels, scenes: list[Scene], grid: int) -> _Match | None:
    poses, problem = Poses(detail(grey), _POSES), None
    guesses = [(poses.guess(detail(scene.grey), _FURTHEST_SHIFT), scene) for scene in scenes]
    likeliest = sorted(((g, scene) for g, scene in guesses if g), key=lambda e: -e[0].likeness)
    for guess, scene in likeliest[:_REFINED]:
        sources = (found := guess.refined()).sources
        (in_place, strayed), unchanged = found.parts_found(), found.is_same_scene
        if strayed > _MOST_STRAY_PARTS:
            problem = "parts of it have moved against each other"
        elif unchanged or in_place >= _LEAST_PARTS_IN_PLACE:
            if not unchanged:  # another picture keeps its own framing, to the nearest cell
                whole_cells = np.round(np.linalg.solve(sources[:, :2], sources[:, 2]) * grid)
                sources[:, 2] -= sources[:, :2] @ whole_cells / grid
            places = np.indices((32, 32)).reshape(2, -1) / 31 - 0.5
            inside = abs(sources[:, :2] @ places + sources[:, 2:]).max(axis=0) < 0.51
            if inside.mean() >= _LEAST_COVERED:
                return _Match(scene, sources, unchanged)
            problem = "the camera has moved or zoomed too far"
    if problem:
        raise PhotoError(
            f"It shows a scene that was sent recently, and can't be lined up with it: {problem}. "
            "Together, the two would give that scene away to the server.",
            _ADVICE,
        )
    return None


def _lined_up(image: Pixels, sources: Floats, tiling: Tiling, seed: bytes) -> Pixels:
    """Each cell is nudged at random: the slight error of the map would say where it lies."""
    size, cell, margin = len(image), tiling.cell, len(image) // 3
    mirrored = np.pad(image, [(margin, margin), (margin, margin), (0, 0)], "symmetric")
    corners = cell * np.indices((tiling.grid, tiling.grid)).reshape(2, -1).T
    quads = corners[:, None] + cell * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    noise = np.frombuffer(hashlib.shake_256(b"jitter" + seed).digest(corners.size), np.int8)
    places = (quads / size - 0.5) @ sources[:, :2].T + sources[:, 2]
    places = size * (places + 0.5) + margin + _JITTER / 128 * noise.reshape(-1, 1, 2)
    mesh = [
        ((left, top, left + cell, top + cell), quad[:, ::-1].ravel().tolist())
        for (top, left), quad in zip(corners.tolist(), places, strict=True)
    ]
    how = (Image.Transform.MESH, mesh, Image.Resampling.BICUBIC)
    return np.asarray(Image.fromarray(mirrored).transform((size, size), *how))
