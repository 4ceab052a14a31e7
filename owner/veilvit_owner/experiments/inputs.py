"""The photos and keys of an experiment. Both are seeded, so a second run meets the same ones."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from veilvit_owner.data.datasets import classes_of, find_dataset
from veilvit_owner.data.duplicates import Surveyed, find_repeats, survey
from veilvit_owner.data.listing import DataSource, Labelled
from veilvit_owner.data.sampling import in_turns, typical_side
from veilvit_owner.data.splits import divide
from veilvit_owner.data.windows import choose_window
from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.conventional import conventional_keys
from veilvit_owner.method.keys import make_keys
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.preparation import keys_record
from veilvit_shared.cipher.tiling import Window
from veilvit_shared.errors import InputError


class Photos(NamedTuple):
    train: list[Surveyed]
    validation: list[Surveyed]
    test: list[Surveyed]
    classes: list[str]
    side: float  # a typical photo's short side
    window: Window | None = None

    def __str__(self) -> str:
        return (
            f"{len(self.train):,} training, {len(self.validation):,} validation and "
            f"{len(self.test):,} test photos of {len(self.classes)} classes"
        )


def draw_photos(
    source: Path | DataSource, most_train: int, most_test: int, reporter: Reporter
) -> Photos:
    """The classes take turns. A split that the source lacks is held out of the training photos."""
    dataset = find_dataset(source, reporter)
    listed = dataset.for_training()[0]
    classes = classes_of(listed, dataset.source)

    def draw(photos: Sequence[Labelled], most: int) -> list[Surveyed]:
        known = set(classes)
        return survey(in_turns([photo for photo in photos if photo.label in known], most), reporter)

    train = draw(listed, most_train)
    copies = find_repeats(train, reporter, only_copies=True)
    held_out = []
    for split, most in {"test": most_test, "validation": most_train // 4}.items():
        own = draw(dataset.splits.get(split, []), most)
        train, held = divide(
            train, own, copies, source=random.Random(0), groups=dataset.groups
        ).values()
        if not held:
            raise InputError(
                f"There are too few different photos to hold any out as a {split} set.",
                "Use more: ten or more a class is a sensible least.",
            )
        held_out.append(held)
    test, validation = held_out
    return Photos(
        train,
        validation,
        test[:most_test],
        classes,
        typical_side(listed),
        choose_window(listed, None),
    )


def seeded_keys(options: Options, photos: Photos, seed: int = 0) -> Keys:
    """As `train` makes them, but for the seed. They protect nothing."""
    source = random.Random(seed)
    fixed, secret = (options.fixed_blocks, options.fixed_pixels), source.randbytes(32).hex()
    model_key, cipher = make_keys(
        options.tiling(photos.side, photos.window), *fixed, secret, source
    )
    return keys_record(options, model_key, cipher, photos.classes, f"{seed:032x}")


def conventional(keys: Keys, blocks: int, values: int) -> Keys:
    unmoved, image_key = conventional_keys(keys.cipher.key, blocks, values, random.Random(0))
    cipher = keys.cipher.model_copy(update={"key": image_key})
    return keys.model_copy(update={"model_key": unmoved, "cipher": cipher})
