import re
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parties import TINY, Party, write_photos
from veilvit_owner import Reporter
from veilvit_owner.cli.demo import with_test_split
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.duplicates import Surveyed
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.data.splits import divide
from veilvit_owner.keystore.plan import parse_path, spell_path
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
    strays = [place for place, _ in find_dataset(tmp_path).passed_over]
    assert strays == [tmp_path / "loose.jpg", tmp_path / "c"]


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
    path = Path("/caf\udce9 100%/é.jpg")
    assert spell_path(path).isascii()
    assert parse_path(spell_path(path)) == path


@given(st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=30), min_size=2, max_size=5))
def test_validation_takes_from_every_class_and_keeps_copies_on_one_side(classes):
    photos, copies = [], {}
    for label, groups in enumerate(classes):
        for size in groups:
            first, *others = group = [Surveyed(Path(), str(label), "", None) for _ in range(size)]
            photos += group
            copies |= dict.fromkeys(others, first)
    train, validation = divide(photos, [], copies).values()
    assert Counter(train + validation) == Counter(photos)
    assert len({p.label for p in train}) == len({p.label for p in validation}) == len(classes)
    assert all((copy in train) == (first in train) for copy, first in copies.items())


@pytest.mark.parametrize("wrapper", ["", "./", "My photos/", "a/b/", "windows\\"])
def test_a_zip_reads_as_its_folder_does(tmp_path, wrapper):
    members = {"猫/2020/1.JPG": b"one", "7/2.png": b"two", "7/._2.png": b"", "../up/3.jpg": b""}
    with zipfile.ZipFile(path := tmp_path / "Photos.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(wrapper + name, content)
        archive.writestr("__MACOSX/x/4.jpg", b"")
    [photos] = find_dataset(path).splits.values()
    assert [(p.label, photo_bytes(p.path)) for p in photos] == [("7", b"two"), ("猫", b"one")]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="not a whole zip"):
        find_dataset(path)


def test_the_demo_tests_on_no_copy_of_a_training_photo(tmp_path):
    root = write_photos(tmp_path / "photos", 5)
    for photo in list(root.rglob("*.jpg")):
        photo.with_name(f"copy-{photo.name}").write_bytes(photo.read_bytes())
    held_in, test = with_test_split(root, tmp_path / "held-in.csv", Reporter())
    trained = {photo.path.read_bytes() for photo in find_dataset(held_in).splits["train"]}
    assert (len(trained), len(test)) == (12, 6)
    assert not trained & {photo.path.read_bytes() for photo in test}


@pytest.mark.slow
def test_a_dry_run_names_the_problems_and_needs_no_server(tmp_path):
    root = tmp_path / "photos"
    write_photos(root / "Train", 22, classes={"=big": (200, 50, 50)})
    write_photos(root / "Train", 2, seed=1, classes={"small": (50, 50, 200)})
    (root / "TEST" / "small").mkdir(parents=True)
    Image.open(next(root.glob("Train/small/*"))).resize((200, 188)).save(root / "TEST/small/a.png")
    (root / "Train" / "small" / "notes.jpg").write_text("no photo")
    for number in range(20):
        (root / "Train" / "small" / f"{number}.txt").touch()
    cli = Party("owner", tmp_path)
    result = cli.json("train", root, "--dry-run", "--scheme=paper", f"--backbone={TINY}")
    assert result["classes"] == {
        "=big": {"train": 20, "validation": 2, "test": 0},
        "small": {"train": 1, "validation": 1, "test": 1},
    }
    for problem in (
        "notes.jpg: It is empty, or not",
        "across splits.*a.png",
        "Tiny.*small",
        "lopsided",
        "And 17 more",
    ):
        assert any(re.search(problem, text) for text in result["problems"]), problem
    named = [sum(".txt" in text for text in result[key]) for key in ("problems", "all_problems")]
    assert named == [3, 20]
    assert result["upload_bytes"] == pytest.approx(22.1e6 + 24 * 150_528, rel=0.05)
    assert Image.open(tmp_path / result["picture"]).width > 3 * 224


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (("train/cat.1.jpg", "test/1.jpg"), "hold no class folders"),
        (("cat/train/1.jpg", "cat/test/2.jpg", "dog/train/3.jpg"), "splits of its own"),
    ],
)
def test_test_photos_are_never_taken_for_training_photos(tmp_path, paths, cause):
    with pytest.raises(InputError, match=cause):
        labels(tmp_path, *paths)


def test_bins_are_ignored_and_other_files_are_named(tmp_path):
    paths = (
        "all/a/1.HIF",
        "all/a/2.dng",
        "all/b/1.jpg",
        "all/b/#recycle/2.jpg",
        "$RECYCLE.BIN/3.jpg",
    )
    assert labels(tmp_path, *paths) == {"train": ["a", "b"]}
    [(place, reason)] = find_dataset(tmp_path).passed_over
    assert (place.name, reason[:8]) == ("2.dng", "its name")
