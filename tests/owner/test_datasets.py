import re
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parties import TINY, Notes, Party, write_photos
from veilvit_owner import DataSource, Options, Reporter, preview_upload
from veilvit_owner.cli.demo import with_test_split
from veilvit_owner.data.datasets import classes_of, find_dataset
from veilvit_owner.data.duplicates import Surveyed
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.data.splits import divide
from veilvit_owner.keystore.plan import parse_path, spell_path
from veilvit_shared.errors import InputError


def found(root, *paths, **flags):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return find_dataset(DataSource(root, **flags))


def labels(root, *paths):
    splits = found(root, *paths).splits
    return {split: [photo.label for photo in photos] for split, photos in splits.items()}


def test_flat_folders_with_subfolders_and_clutter(tmp_path):
    paths = ("a/1.JPG", "a/2019/2.png", "a/._1.JPG", "a/Thumbs.db", "__MACOSX/a/1.jpg", "b/1.heic")
    assert labels(tmp_path, *paths, "loose.jpg", "c/1.raw", "veilvit-audit/audit.png") == {
        "train": ["a", "a", "b"]
    }
    strays = [place for place, _ in find_dataset(tmp_path).passed_over]
    assert strays == [tmp_path / "loose.jpg", tmp_path / "c"]


def test_splits_in_any_case_inside_an_unpacked_archive(tmp_path):
    splits = labels(
        tmp_path, "x/Train/caf\u00e9/1.jpg", "x/VALID/cafe\u0301/1.jpg", "x/test/b/1.jpg"
    )
    assert splits == {"train": ["caf\u00e9"], "validation": ["caf\u00e9"], "test": ["b"]}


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
        (("train_images/1.jpg", "TestSet/2.jpg"), "hold no class folders"),
        (("cat/1.jpg", "cat/test/2.jpg", "dog/3.jpg"), "splits of its own"),
        (("north/a/1.jpg", "north/b/2.jpg", "south/a/3.jpg", "south/b/4.jpg"), "--class-level 2"),
        (("cat/1.jpg", "dog/2.jpg", "test_v2/3.jpg"), "holds test photos"),
        (("cat/1.jpg", "dog/2.jpg", "new/cat/3.jpg", "new/dog/4.jpg"), "holds test photos"),
        (("scans_part_1/1.jpg", "scans_part_2/2.jpg"), "parts of a data set"),
        (("images/1.jpg", "masks/1.png", "labels.csv"), "only one class.*labels.csv"),
        (("cat/train/1.jpg", "cat/test/2.jpg", "dog/train/3.jpg"), "splits of its own"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, paths, cause):
    with pytest.raises(InputError, match=cause):
        classes_of(found(tmp_path, *paths).for_training()[0], tmp_path)


@pytest.mark.parametrize(
    ("paths", "others", "left_out"),
    [
        (
            "seg_train/seg_train/{}/1.jpg seg_test/seg_test/{}/2.jpg seg_pred/3.jpg",
            "test",
            "seg_pred",
        ),
        ("Training_Data/{}/1.jpg val2017/{}/2.jpg", "validation", ""),
        ("train/fold1/{}/1.jpg train/fold2/{}/2.jpg test/{}/3.jpg", "test", ""),
        ("fold_0/{}/1.jpg fold_1/{}/2.jpg test/{}/3.jpg", "test", ""),
        ("train_val/{}/1.jpg test/{}/3.jpg", "test", ""),
        ("{}/2019/1.jpg {}/2020/2.jpg", "", ""),
        ("train/{}/images/1.jpg val/images/2.jpg", "", "val/images"),
        ("{}/images/1.jpg {}/masks/1.png", "", "ant/masks bee/masks"),
        ("{}/1.jpg {}/1_mask.png", "", "ant/1_mask.png bee/1_mask.png"),
        ("{}/1.jpg {}_masks/1.png", "", "ant_masks bee_masks"),
        ("flowers_train/{}/1.jpg test/{}/2.jpg", "test", ""),
        ("a_train/a_train/{}/1.jpg a_test/a_test/2.jpg", "", "a_test/a_test/2.jpg"),
        ("{}/1.jpg my_test_photos/2.jpg", "", "my_test_photos"),
        ("images/{}/1.jpg masks/{}/1.png", "", "masks"),
        ("{}/1.jpg no_label/2.jpg", "", "no_label"),
        ("{}/1.jpg test/2.jpg", "", "test"),
        ("{}/1.jpg test/{}/2.jpg", "", "test"),
        ("{}/IM0001 {}/README", "", "ant/README bee/README"),
    ],
)
def test_layouts_of_known_data_sets(tmp_path, paths, others, left_out):
    dataset = found(tmp_path, *(p.format(c) for p in paths.split() for c in ("ant", "bee")))
    classes = {split: {p.label for p in photos} for split, photos in dataset.splits.items()}
    assert classes == {split: {"ant", "bee"} for split in ["train", *others.split()]}
    assert [place for place, _ in dataset.passed_over] == [tmp_path / p for p in left_out.split()]
    assert not any(
        re.search("test|mask", str(p.path)[len(str(tmp_path)) :]) for p in dataset.splits["train"]
    )


@pytest.mark.parametrize(
    "classes", [["K", "Na", "valid"], ["face", "face_mask"], ["test tube", "train station"]]
)
def test_classes_that_only_sound_like_something_else(tmp_path, classes):
    assert labels(tmp_path, *(f"{name}/1.jpg" for name in classes)) == {"train": classes}


def test_the_class_level_settles_a_layout(tmp_path):
    paths = [f"{outer}/{inner}/1.jpg" for outer in ("north", "south") for inner in "ab"]
    for level, classes, groups in (
        (1, {"north", "south"}, {*"ab"}),
        (2, {*"ab"}, {"north", "south"}),
    ):
        dataset = found(tmp_path, *paths, class_level=level, group_by_folder=True)
        assert {photo.label for photo in dataset.splits["train"]} == classes
        assert set(dataset.groups.values()) == groups


def test_a_deflate64_zip_gets_one_refusal(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a/1.jpg", b"")
        archive.infolist()[0].compress_type = 9
    with pytest.raises(InputError, match=r"Deflate64\. Unpack"):
        find_dataset(path)


@given(st.lists(st.text("abc", min_size=2, max_size=9), min_size=4, max_size=40))
def test_a_group_stays_on_one_side(patients):
    photos = [
        Surveyed(Path(f"{patient}/{number}"), label, "", None)
        for patient, labels in enumerate(patients)
        for number, label in enumerate(labels)
    ]
    groups = {photo.path: photo.path.parts[0] for photo in photos}
    train, validation = divide(photos, [], {}, groups=groups).values()
    assert not {groups[p.path] for p in train} & {groups[p.path] for p in validation}
    assert validation
    assert {photo.label for photo in train} == set("".join(patients))


def test_a_failing_dry_run_keeps_the_warnings_that_hold_its_cause(tmp_path):
    write_photos(tmp_path, 3, classes={"ant": (9, 9, 9), "ａｎｔ": (99, 9, 9), "b": (9, 99, 9)})  # noqa: RUF001
    (tmp_path / "cow").mkdir()
    (tmp_path / "cow" / "1.jpg").touch()
    options = Options(scheme="paper", backbone=TINY)
    with pytest.raises(InputError, match="'cow' is left with no"):
        preview_upload(tmp_path, options, notes := Notes())
    assert any("1.jpg: It is empty" in text for text in notes.texts)
    assert "Classes: 4 (ant, b, cow, " in notes.texts[0]
    (tmp_path / "cow" / "1.jpg").unlink()
    assert any("differ only in" in text for text in preview_upload(tmp_path, options).problems)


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
