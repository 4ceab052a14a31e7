import csv
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilvit_owner import DataSource
from veilvit_owner.data.datasets import find_dataset
from veilvit_shared.errors import InputError

FILES = ("img/Caf\u00e9 1.JPG", "img/b.png")
CLEAN = "file,label\nimg/Café 1.JPG,猫\nimg/b.png,007\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("labels")
    (root / "img").mkdir()
    for name in FILES:
        (root / name).touch()

    def read(content, name="labels.csv", **flags):
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        dataset = find_dataset(DataSource(root / name, **flags))
        read.passed_over, read.dataset = dataset.passed_over, dataset
        return {
            split: [(path.relative_to(root).as_posix(), label) for path, label in photos]
            for split, photos in dataset.splits.items()
        }

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , ").replace("\n", "\n,,\n\n"),
        "Survey of 2026, final;;\n;;\n" + CLEAN.replace(",", ";").replace("\n", ";\n"),
        CLEAN.partition("\n")[2],
        CLEAN + CLEAN,
        "Labels,2026\n" + CLEAN.replace("label", "animal"),
        "label;kg;file\n猫;1,5;img/Café 1.JPG\n007;2,5;img/b.png\n",
        "was,file,label,usage\na.jpg,img/Café 1.JPG,猫,train\nb.jpg,img/b.png,007,Training\n",
        CLEAN.replace("img/", ".\\IMG\\").replace("\u00e9", "e\u0301"),
        CLEAN.replace("img/", "C:\\Users\\me\\Desktop\\img\\"),
        'No,Class,Notes,Image\n1,猫,"two\nlines",img/Café 1.JPG\n2,007,,img/b.png\n',
        "id,breed\nCafé 1,猫\nb,007\n",
        "Café 1,猫\nb,007\n",
        CLEAN.replace("img/", ""),
        "img/Café 1.JPG 猫\nimg/b.png   007\n",
        "filename, 猫, 007, Unlabeled\nimg/Café 1.JPG, 1, 0, 0\nimg/b.png, 0, 1, 0\n",
        CLEAN.replace("img/C", "/data/local-files/?d=img/C").replace(" 1", "%201"),
        "annotation_id,annotator,kind,id,image,lead_time\n"
        "1,1,猫,1,/data/upload/1/0f3a9c1e-Café 1.JPG,2.5\n2,1,007,2,/data/upload/1/b.png,3\n",
    ],
)
def test_a_table_as_people_save_it(read, content):
    assert read(content) == {"train": list(zip(FILES, ("猫", "007"), strict=True))}
    assert read.passed_over == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("猫", "chat").encode("cp1252"), "CSV UTF-8"),
        ("file,a,b\nimg/b.png,1,2\n", "several columns"),
        ("id,label\n17,cat\n", "no row with a photo.*--images"),
        (CLEAN + "img/b.png,8\n", "line 4.*than line 3"),
        (CLEAN + "img/c.png,cat, large\n", "line 4, has more cells"),
        (CLEAN.replace("猫", '"猫'), "line 2: a quote is not closed"),
        ("file,label,split\nimg/b.png,1,later\n", "'later' is no split"),
        ("file,label,partition\nimg/b.png,a,0\n", "'0' is no split.*--split-column"),
        ("file,label,x\nimg/b.png,1,test\nc.png,2,train\nd.png,2,extra\n", "'extra' is no split"),
        ("file,label,split,is_test\nimg/b.png,1,train,1\n", "--split-column"),
        ("file,label\nimg/b.png,a\nc.png,b\nd.png,a b\n", "line 4: 'a b' looks like several"),
        ("file,label\nimg/b.png,a\nc.png,a|z\n", "looks like several"),
        ("file,tags\nimg/b.png,haze primary\nc.png,clear primary\n", "looks like several"),
        ('file,label\nimg/b.png,"[1, 2]"\n', "looks like several"),
        ("file,label\nimg/b.png,a;b\nc.png,a;c\n", "looks like several"),
        ("file,split\nimg/b.png,train\n", "no labels"),
        ("file,label,fold\nimg/b.png,a,0\nc.png,a,test\n", "'0' is no split"),
        ("file,label,split\nimg/b.png,a,train\nc.png,a,\n", "leaves the others empty"),
        ("file,a,b\nimg/b.png,1,1\n", "both 'a' and 'b'"),
        ("file,label\nc.png,a\nd.png,b\n", "None of the files.*--images"),
        ("file,label\n" + "img/b.png,a\n" * 1_100_000, "over 500,000 rows"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else None,
)
def test_an_ambiguous_table_is_explained(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_splits_and_rows_that_are_left_out(read):
    found = read("file,label,Split\nimg/b.png,a,Valid\nimg/c.png,,train\nTotal,2,\n")
    assert found == {"validation": [("img/b.png", "a")]}
    assert [f"{place[-6:]}: {reason}" for place, reason in read.passed_over] == [
        "line 3: it names no label.",
        "line 4: it names no photo in a known format.",
    ]


@given(
    st.sampled_from(",;\t|"), st.lists(st.text('ab1 ,;|"=é', min_size=1), min_size=2, max_size=2)
)
def test_any_label_survives_any_separator(read, separator, labels):
    rows = [
        (name, " ".join(f"x{label}x".split())) for name, label in zip(FILES, labels, strict=True)
    ]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("file", "label"), *rows])
    assert read(text.getvalue(), label_column="label") == {"train": rows}


@pytest.mark.parametrize(
    ("title", "cells", "splits"),
    [
        ("is_valid", ("False", "True"), ["train", "validation"]),
        ("is_training_image", ("1", "0"), ["train", "test"]),
        ("for_testing", ("N", "Y"), ["train", "test"]),
        ("test_flag", ("", "x"), ["train", "test"]),
        ("partition", ("dev", "test"), ["validation", "test"]),
        ("Usage", ("Training", "PublicTest"), ["train", "test"]),
    ],
)
def test_columns_of_splits(read, title, cells, splits):
    rows = (f"{name},a,{cell}\n" for name, cell in zip(FILES, cells, strict=True))
    assert list(read(f"file,label,{title}\n" + "".join(rows))) == splits


@pytest.mark.parametrize("missing", ["NA", "nan", "#N/A", "NULL", "?", "unlabeled"])
def test_a_missing_label_is_no_class(read, missing):
    assert read(CLEAN.replace("007", missing)) == {"train": [(FILES[0], "猫")]}
    assert missing in read.passed_over[0][1]


def test_flags_settle_the_columns_and_a_patient_is_a_group(read):
    table = "was,now,label,dx,split,Patient ID,site\nimg/Café 1.JPG,img/b.png,a,b,x,p7,north\n"
    flags = {"file_column": "now", "label_column": "DX", "split_column": "none"}
    assert read(table, **flags) == {"train": [("img/b.png", "b")]}
    assert "groups from 'Patient ID'" in str(read.dataset)
    for column, groups in ((None, ["p7"]), ("7", ["north"]), ("none", [])):
        read(table, **flags, group_column=column)
        assert list(read.dataset.groups.values()) == groups
    with pytest.raises(InputError, match=r"no column 'kind'\. Its columns are 'was'"):
        read(table, **flags | {"label_column": "kind"})


def test_a_one_hot_table_can_have_groups(read):
    table = "file,cat,site,dog\nimg/Café 1.JPG,1,north,0\nimg/b.png,0,south,1\n"
    found = read(table, "_classes.csv", group_column="site")
    assert found == {"train": list(zip(FILES, ("cat", "dog"), strict=True))}
    assert list(read.dataset.groups.values()) == ["north", "south"]


def test_a_class_of_a_one_hot_table_may_be_called_train(read):
    found = read("file,target,train\nimg/Café 1.JPG,1,0\nimg/b.png,0,1\n")
    assert found == {"train": list(zip(FILES, ("target", "train"), strict=True))}


def test_label_studios_json(read):
    pairs = list(zip(FILES, ("猫", "007"), strict=True))
    full = [
        {"data": {"image": name}, "annotations": [{"result": [{"value": {"choices": [label]}}]}]}
        for name, label in pairs
    ]
    short = [{"image": name, "id": 1, "choice": label} for name, label in pairs]
    for records in (full, short):
        assert read(json.dumps(records), "export.json") == {"train": pairs}
    assert read("\n".join(map(json.dumps, short)), "metadata.jsonl") == {"train": pairs}


@pytest.mark.parametrize("name", ["metadata.csv", "_classes.csv"])
def test_a_table_among_the_photos_of_each_split(tmp_path, name):
    with zipfile.ZipFile(path := tmp_path / "export.zip", "w") as archive:
        for split in ("train", "valid", "test"):
            archive.writestr(f"{split}/{name}", f"file_name,label\n1.jpg,{split}ed\n")
            archive.writestr(f"{split}/1.jpg", b"")
    assert {split: photos[0] for split, photos in find_dataset(path).splits.items()} == {
        "train": (path / "train/1.jpg", "trained"),
        "validation": (path / "valid/1.jpg", "valided"),
        "test": (path / "test/1.jpg", "tested"),
    }


def test_a_name_in_two_folders_is_never_guessed(tmp_path):
    for name in ("train_images/1.jpg", "test_images/1.jpg", "big/2.jpg", "small/2.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (table := tmp_path / "labels.csv").write_text("id,label\n1,a\n")
    assert find_dataset(table).splits["train"] == [(tmp_path / "train_images/1.jpg", "a")]
    table.write_text("train_images/1.jpg a\ntest_images/1.jpg a\n")
    assert list(find_dataset(table).splits) == ["train", "test"]
    table.write_text("id,label\n2,a\n")
    with pytest.raises(InputError, match=r"could mean .*--images"):
        find_dataset(table)
    assert find_dataset(DataSource(table, images=tmp_path / "big")).splits["train"][0].path.exists()
