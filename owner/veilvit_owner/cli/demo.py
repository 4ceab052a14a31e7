"""All three parties on loopback, in a temporary folder."""

import csv
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from skimage import data

from veilvit_client import Client
from veilvit_owner.data.datasets import Photos, classes_of, find_dataset
from veilvit_owner.data.duplicates import find_repeats, survey
from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.data.splits import divide
from veilvit_owner.options import Options
from veilvit_owner.owner import Owner
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.evaluation import Evaluation, answer, check_classes
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.tiling import Scheme
from veilvit_shared.errors import InputError, UnreachableError
from veilvit_shared.files import refuse_existing
from veilvit_shared.photos.pictures import sheet
from veilvit_shared.protocol.backbones import DEFAULT_BACKBONE

_SAMPLE_BACKBONE = "vit_tiny_patch16_224"
_SAMPLE_EPOCHS = 6
_PICTURE_ROWS = 4
_START_SECONDS = 180
_SOURCES = {
    "brick": data.brick,
    "cat": data.chelsea,
    "coffee": data.coffee,
    "galaxies": data.hubble_deep_field,
    "grass": data.grass,
    "tissue": data.immunohistochemistry,
}
_CROPS_DOWN = 5
_CROPS_ACROSS = {"train": 4, "test": 2}


def run_demo(
    photos: Photos | None,
    picture: Path,
    backbone: str | None,
    epochs: int | None,
    reporter: Reporter,
) -> dict[Scheme, Evaluation]:
    with tempfile.TemporaryDirectory(prefix="veilvit-demo-") as folder:
        scratch = Path(folder)
        if photos is None:
            photos = scratch / "samples"
            write_samples(photos)
            backbone, epochs = backbone or _SAMPLE_BACKBONE, epochs or _SAMPLE_EPOCHS
        choices = [Options(scheme=s, backbone=backbone or DEFAULT_BACKBONE) for s in SCHEMES]
        photos, test = with_test_split(photos, scratch / "held-in.csv", reporter)
        picture.parent.mkdir(parents=True, exist_ok=True)
        shown = draw_sample(test, _PICTURE_ROWS, choices[0].tiling(), reporter)
        columns, evaluations = {"Photo": list(shown.pixels)}, {}
        with (
            local_server(scratch / "server") as (url, token),
            Owner(url, token, scratch / "owner", reporter=reporter) as owner,
        ):
            reporter.note(f"A server is running at {url}. Its files and the keys are temporary.")
            for options in choices:
                scheme = options.scheme
                reporter.note(f"== {scheme}: the owner trains and invites, and a client queries")
                owner.train(photos, name=scheme, options=options, epochs=epochs)
                owner.invite(scheme, scratch / f"{scheme}.invite")
                with Client(scratch / f"{scheme}.invite") as client:
                    evaluations[scheme] = answer(client, test, reporter).evaluation
                    paste = client.invitation.cipher.tiling.paste
                    columns[f"Sent in {scheme}"] = [
                        paste(client.encrypt(photo_bytes(p)))[0] for p in shown.paths
                    ]
    sheet(columns).save(picture)
    reporter.note(
        "Looking like noise proves little: `veilvit-owner audit` shows what a server gets."
    )
    return evaluations


@contextmanager
def local_server(data: Path) -> Iterator[tuple[str, str]]:
    """A real server process on a free port. Yields its address and its owner token."""
    command = [sys.executable, "-m", "veilvit_server", "serve", "--port=0", f"--data={data}"]
    log = data.with_suffix(".log")
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (found := re.search(r"Serving at (\S+),", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    last_words = log.read_text().strip().rpartition("\n")[2]
                    raise UnreachableError("The demo's server did not start.", last_words)
                time.sleep(0.1)
            yield found[1], (data / "owner-token").read_text().strip()
        finally:
            server.terminate()


def with_test_split(
    photos: Photos, held_in: Path, reporter: Reporter
) -> tuple[Photos, list[Labelled]]:
    """What to train on and what to test on. With no test split, a fifth of each class is kept."""
    dataset = find_dataset(photos)
    train = [photo for split in dataset.for_training() for photo in split]
    classes = classes_of(train, dataset.source)
    if "test" in dataset.splits:
        check_classes(dataset.splits["test"], classes)
        return photos, dataset.splits["test"]
    found = survey(train, reporter)
    copies = find_repeats(found, reporter, only_copies=True)
    kept, test = divide(found, [], copies, classes, random.Random(0), 0.2, dataset.groups).values()
    if not test:
        raise InputError(
            f"{dataset.source} has too few photos for the demo.", "Give five or more a class."
        )
    with held_in.open("w", encoding="utf-8", newline="") as table:
        rows = ((photo.path.absolute(), photo.label) for photo in kept)
        csv.writer(table).writerows([("file", "label"), *rows])
    return held_in, [Labelled(photo.path, photo.label) for photo in test]


def write_samples(root: Path) -> None:
    """Crops of scikit-image's photos: from the left for training, and from the right to test."""
    refuse_existing(root)
    for label, load in _SOURCES.items():
        photo = Image.fromarray(load())
        # Within a split, neighbouring crops overlap by half. The splits share no pixel.
        steps_across = sum(count + 1 for count in _CROPS_ACROSS.values())
        step = min(photo.width // steps_across, photo.height // (_CROPS_DOWN + 1))
        for split, across in _CROPS_ACROSS.items():
            edge = 0 if split == "train" else photo.width - (across + 1) * step
            folder = root / split / label
            folder.mkdir(parents=True)
            for number in range(_CROPS_DOWN * across):
                row, column = divmod(number, across)
                left, top = edge + column * step, row * step
                crop = photo.crop((left, top, left + 2 * step, top + 2 * step))
                crop.save(folder / f"{label}-{number:02}.png")
