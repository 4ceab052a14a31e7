"""Attack bursts that went through the real client, with each shot in a run of its own.

Usage: python benchmarks/bursts.py PHOTOS [BURSTS]

A burst is six crops of one photo, each shifted by up to 6% of its side, exposed differently and
saved as JPEG. In every second burst they are also tilted by up to 2 degrees.
The attacker learns from the other photos.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from veilvit_client import Client, Invitation, PhotoError
from veilvit_owner import Options, Reporter
from veilvit_owner.audit import jigsaw
from veilvit_owner.audit.attacks import QUICK
from veilvit_owner.audit.neighbours import train_neighbours
from veilvit_owner.audit.repeated_views import HAND_SHAKE, VIEWS, average, bridge_scores
from veilvit_owner.audit.scoring import Layouts, neighbours_restored
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.method.keys import make_keys
from veilvit_shared.photos import read_for

TILING = Options().tiling()
CIPHER = make_keys(TILING)[1]


def burst(path: Path, tilt: float, random: np.random.Generator, folder: Path) -> list[Path]:
    photo, files = Image.open(path).convert("RGB"), []
    side = 0.85 * min(photo.size)
    for number in range(VIEWS):
        shake = random.uniform(-HAND_SHAKE, HAND_SHAKE, 2) * bool(number)
        left, top = (np.array(photo.size) - side) / 2 + side * shake
        tilted = photo.rotate(random.uniform(-tilt, tilt) * bool(number), Image.Resampling.BICUBIC)
        shot = tilted.resize((288, 288), box=(left, top, left + side, top + side))
        files.append(folder / f"{number}.jpg")
        ImageEnhance.Brightness(shot).enhance(random.uniform(0.97, 1.03)).save(
            files[-1], quality=90
        )
    return files


def sent(files: list[Path], guarded: bool) -> np.ndarray:
    unused = {"server": "http://127.0.0.1", "model": "m", "token": "t", "key_id": "0" * 32}
    invitation = Invitation(**unused, cipher=CIPHER, classes=["a", "b"], guard_bursts=guarded)
    views = []
    for file in files:
        with Client(invitation, home=file.parent) as client, suppress(PhotoError):
            views.append(client.encrypt(file)[:, np.argsort(CIPHER.value_order)])
    return np.reshape(views, (len(views), -1, 3, TILING.tile, TILING.tile))


def main() -> None:
    count, random = int(sys.argv[2]) if len(sys.argv) > 2 else 12, np.random.default_rng(0)
    listed = find_dataset(Path(sys.argv[1])).splits["train"]
    sample = draw_sample(listed, QUICK.photos, TILING, Reporter())
    model = train_neighbours(sample.pixels[count:], TILING, QUICK.neighbour_steps, lambda _: None)
    results, refused = [], 0
    for number, path in enumerate(sample.paths[:count]):
        with tempfile.TemporaryDirectory() as folder:
            files = burst(path, 2 * (number % 2), random, Path(folder))
            places = CIPHER.unkeyed_tiles(read_for(TILING, files[0])[None])[1].places
            unguarded, guarded = sent(files, False), sent(files, True)
        refused += VIEWS - len(guarded)
        first, alone = guarded[0], model.scores(guarded[0])
        scores = {
            "one view": alone,
            "a burst sent as it is": alone + bridge_scores(first, unguarded[1:], TILING),
            "a guarded burst, by bridging": alone + bridge_scores(first, guarded[1:], TILING),
            "a guarded burst, by averaging": model.scores(average(first, guarded[1:])),
        }
        layouts = [jigsaw.solve(each, TILING.grid, QUICK.solver) for each in scores.values()]
        laid = Layouts(*map(np.stack, zip(*layouts, strict=True)))
        results.append(neighbours_restored(laid, places.repeat(len(scores), axis=0), TILING.grid))
    for title, figures in zip(scores, np.transpose(results), strict=True):
        print(f"{title:32} {figures.mean():.3f} on average, {figures.max():.3f} at most")
    print(f"{refused} of {count * VIEWS} shots were refused")


if __name__ == "__main__":
    main()
