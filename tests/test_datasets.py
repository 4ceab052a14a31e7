from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilvit_owner.datasets import find_dataset
from veilvit_owner.records import parse_path, spell_path
from veilvit_owner.survey import Surveyed, divide
from veilvit_shared.errors import InputError


def labels(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return {split: [p.label for p in photos] for split, photos in find_dataset(root).splits.items()}


def test_flat_folders_with_subfolders_and_clutter(tmp_path):
    paths = ("a/1.JPG", "a/2019/2.png", "a/._1.JPG", "a/Thumbs.db", "__MACOSX/a/1.jpg", "b/1.heic")
    assert labels(tmp_path, *paths, "loose.jpg", "c/1.raw", "veilvit-audit/audit.png") == {
        "train": ["a", "a", "b"]
    }
    assert find_dataset(tmp_path).passed_over == [tmp_path / "loose.jpg", tmp_path / "c"]


def test_splits_in_any_case_inside_an_unpacked_archive(tmp_path):
    found = labels(
        tmp_path, "x/Train/caf\u00e9/1.jpg", "x/VALID/cafe\u0301/1.jpg", "x/test/b/1.jpg"
    )
    assert found == {"train": ["caf\u00e9"], "validation": ["caf\u00e9"], "test": ["b"]}


def test_a_class_may_be_called_train(tmp_path):
    assert labels(tmp_path, "bus/1.jpg", "train/1.jpg") == {"train": ["bus", "train"]}
    with pytest.raises(InputError, match="unclear"):
        labels(tmp_path, "train/steam/1.jpg")


def test_a_link_back_to_its_parent_is_followed_once(tmp_path):
    labels(tmp_path, "a/1.jpg")
    (tmp_path / "a" / "again").symlink_to(tmp_path / "a")
    assert labels(tmp_path) == {"train": ["a"]}


def test_a_name_that_is_not_unicode_survives_the_plan():
    path = Path("caf\udce9 100%/é.jpg")
    assert spell_path(path).isascii()
    assert parse_path(spell_path(path)) == path


@given(st.lists(st.integers(3, 60), min_size=2, max_size=5))
def test_validation_takes_from_every_class_and_never_a_copy(sizes):
    photos = [
        Surveyed(
            path=Path(), label=str(label), sha256=f"{label}-{max(number, 1)}", fingerprint=None
        )
        for label, size in enumerate(sizes)
        for number in range(size)
    ]
    train, validation = divide(photos, []).values()
    assert Counter(train + validation) == Counter(photos)
    assert len({p.label for p in train}) == len({p.label for p in validation}) == len(sizes)
    assert not {p.sha256 for p in train} & {p.sha256 for p in validation}
