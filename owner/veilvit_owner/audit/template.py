"""Attack 5 without learning: where photos share a layout, others show where each tile belongs.

It is quick enough for `train` to run before every upload. It is granted the most similar photos
and how they lie on the target, which a server would find by trying them in turn.
"""

from collections import Counter, defaultdict

import numpy as np
from scipy.optimize import linear_sum_assignment

from veilvit_owner.audit.scoring import Layouts, neighbours_restored
from veilvit_owner.audit.symmetry import Indices, turned_values
from veilvit_owner.data.duplicates import distinct
from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.sampling import draw_sample, in_turns
from veilvit_owner.method.keys import make_keys
from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import InputError
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.photos.scenes import THUMBNAIL, Floats, Poses, detail, fingerprint, warped

_SIMILAR = 3  # photos in a template, so that one chance likeness can't make it
_COLOUR_WEIGHT = 0.3  # beside a tile's detail, which no tint changes
_MOST_CLASSES, _MOST_PHOTOS, _LEAST_A_CLASS = 16, 128, 4
_TOO_MUCH = 0.15  # under the audit's 0.2, since an attack that learns gets about a third more


class Templates:
    def __init__(self, photos: Pixels, tiling: Tiling) -> None:
        self._photos, self._tiling = photos, tiling
        self._details = np.stack([_detail_of(photo) for photo in photos])
        self._spectra = abs(np.fft.rfft2(self._details))  # a shift leaves them alone

    def place(
        self, target: Pixels, tiles: Pixels, without: int | None = None
    ) -> tuple[Indices, Indices]:
        """The sent tile for each cell, and its turn. Photo number `without` is not used."""
        own, tiling = _detail_of(target), self._tiling
        ranked = np.square(self._spectra - abs(np.fft.rfft2(own))).sum(axis=(1, 2)).argsort()
        similar = []
        for number in ranked[ranked != without][:_SIMILAR]:
            guess = Poses(self._details[number], np.eye(2)[None]).guess(own, 0.1)
            photo = self._photos[number]
            similar.append(warped(photo, guess.refined().sources, "white") if guess else photo)
        template = tiling.cut(np.median(similar, axis=0).astype(np.uint8)[None])[0]
        turns = turned_values(tiling.tile)[: 8 if tiling.turned else 1]
        cells, pieces = _described(template), _described(tiles)[:, turns].reshape(-1, tiling.values)
        misfits = np.square(pieces).sum(axis=1) - 2 * cells @ pieces.T
        misfits = misfits.reshape(len(cells), len(tiles), -1)
        rows, chosen = linear_sum_assignment(misfits.min(axis=2))
        return chosen, misfits[rows, chosen].argmin(axis=1)


def refuse_shared_layout(photos: list[Labelled], tiling: Tiling, reporter: Reporter) -> None:
    by_class = _restored_by_class(photos, tiling, reporter)
    judged = {repr(name): each for name, each in by_class.items() if len(each) >= _LEAST_A_CLASS}
    judged["all classes"] = [share for each in by_class.values() for share in each] or [0]
    worst = max(judged, key=lambda name: np.mean(judged[name]))
    if (restored := np.mean(judged[worst])) > _TOO_MUCH:
        raise InputError(
            f"The photos of {worst} share one layout, as forms do, and mosaic can't hide that. "
            f"A server with a few like them would put back at least {restored:.0%} of neighbouring "
            "tiles, and could read some of what was entered. Nothing was sent.",
            "`veilvit-owner audit` shows what it would get. Pass --keep-shared-layout if the "
            "server may see that.",
        )


def _restored_by_class(
    photos: list[Labelled], tiling: Tiling, reporter: Reporter
) -> dict[str, list[float]]:
    """For a sample of the largest classes, each photo by a template of the others."""
    largest = dict(Counter(photo.label for photo in photos).most_common(_MOST_CLASSES))
    chosen = in_turns([photo for photo in photos if photo.label in largest], _MOST_PHOTOS)
    sample = draw_sample(distinct(chosen, reporter), _MOST_PHOTOS, tiling, reporter)
    restored: dict[str, list[float]] = defaultdict(list)
    if len(sample.labels) > _SIMILAR:
        templates, cipher = Templates(sample.pixels, tiling), make_keys(tiling)[1]
        for number, (photo, label) in enumerate(zip(sample.pixels, sample.labels, strict=True)):
            tiles, choices = cipher.unkeyed_tiles(photo[None])
            laid = Layouts(*(each[None] for each in templates.place(photo, tiles[0], number)))
            restored[label] += neighbours_restored(laid, choices.places, tiling.grid).tolist()
            reporter.progress("Looking for a shared layout", (number + 1) / len(sample.labels))
    return restored


def _detail_of(photo: Pixels) -> Floats:
    return detail(fingerprint(read_photo(photo, THUMBNAIL)).grey)


def _described(tiles: Pixels) -> Floats:
    values = tiles.astype(np.float32)
    colours = values.mean(axis=(2, 3), keepdims=True)
    return (values - (1 - _COLOUR_WEIGHT) * colours).reshape(len(tiles), -1)
