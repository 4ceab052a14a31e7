import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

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

    def read(content):
        (root / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        dataset = find_dataset(root / "labels.csv")
        read.passed_over = dataset.passed_over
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
        ("id,label\n17,cat\n", "no row with a photo"),
        (CLEAN + "img/b.png,8\n", "line 4.*than line 3"),
        (CLEAN + "img/c.png,cat, large\n", "line 4, has more cells"),
        (CLEAN.replace("猫", '"猫'), "line 2: a quote is not closed"),
        ("file,label,split\nimg/b.png,1,later\n", "'later' is no split"),
    ],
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
    assert read(text.getvalue()) == {"train": rows}
