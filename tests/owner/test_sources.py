"""Scans, groups and data sets in memory, from the owner to a client's answer."""

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from parties import COLOURS, TINY, Notes, write_photos
from scans import dicom
from veilvit_client import Client, InputError, PhotoError, Prediction
from veilvit_owner import DataSource, Options, Owner
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_shared.photos.reading import read_photo

QUICK = Options(scheme="paper", backbone=TINY, patch_size=32)


class Records(list):
    """As a Hugging Face data set presents itself."""

    class Names:
        names = ("ant", "bee")

    features = {"image": None, "label": Names}  # noqa: RUF012


def test_what_programs_hold_reads_as_its_files_do(photos):
    files = find_dataset(photos).splits["train"]
    folder = datasets.ImageFolder(photos / "train", transforms.ToTensor())
    sources = [
        folder,
        torch.utils.data.Subset(folder, range(len(folder))),
        files,
        ((np.asarray(Image.open(path)), label) for path, label in files),
        pandas.DataFrame(files, index=range(100, 100 + len(files))),
        pandas.DataFrame(
            {"picture": [Image.open(p.path) for p in files], "y": [p.label for p in files]}
        ),
        {"train": [(path.read_bytes(), label) for path, label in files]},
    ]
    for source in sources:
        dataset = find_dataset(source)
        assert [photo.label for photo in dataset.splits["train"]] == [p.label for p in files]
        last = photo_bytes(dataset.splits["train"][-1].path)
        assert np.array_equal(read_photo(last, 224), read_photo(files[-1].path, 224))


def test_numbers_take_their_class_names_and_gaps_are_left_out():
    image = Image.new("RGB", (8, 8))
    dataset = find_dataset(Records({"image": image, "label": n} for n in (1, -1, 0)))
    assert [photo.label for photo in dataset.splits["train"]] == ["bee", "ant"]
    dataset = find_dataset(pandas.DataFrame({"image": [image] * 3, "label": [1, None, 2]}))
    assert [photo.label for photo in dataset.splits["train"]] == ["1", "2"]


def test_a_wrong_data_set_gets_our_own_error(photos):
    cropped = datasets.ImageFolder(photos / "train", transforms.RandomCrop(99))
    wrong = {
        "of type int": 7,
        "not a pair": [np.zeros((8, 8))],
        "random transforms": cropped,
        "no split": {"cat": []},
        "several labels": [(np.zeros((8, 8)), [0, 1])],
        "no photos": [],
        "no column '9'": DataSource([(np.zeros((8, 8)), 0)], label_column=9),
    }
    for cause, source in wrong.items():
        with pytest.raises(InputError, match=cause):
            find_dataset(source)


def test_a_model_from_memory(owner, photos):
    train, test = (datasets.ImageFolder(photos / split) for split in ("train", "test"))
    owner.train(train, name="held", options=QUICK, epochs=1)
    from_memory, from_files = owner.evaluate("held", test), owner.evaluate("held", photos)
    assert (from_memory.images, from_memory.accuracy_by_class) == (9, from_files.accuracy_by_class)
    fewer, changes = [(image, train.classes[n]) for image, n in train][1:], []
    owner.sync(fewer, name="held", confirm=lambda c: not changes.append(c), detach=True)
    assert [(len(c.added), len(c.removed)) for c in changes] == [(0, 1)]
    owner.forget("held", [fewer[0][0]], detach=True)
    assert len(owner.home.plan("held").stated) == len(train) - 2
    copies = [(image.resize((200, 188)), label) for image, label in fewer[1:5]]
    assert owner.evaluate("held", copies).uploaded == 4
    owner.delete("held")


def test_scans_of_patients(server, tmp_path):
    def scan(path, hot=None):
        values = np.asarray(Image.open(path))[..., 0] * np.int16(8) - 1000
        values[99, 99] = hot or values[99, 99]
        return values

    files = sorted(write_photos(tmp_path / "jpeg", 12).glob("*/*"))
    rows = [f"{n},{path.parent.name},x,P{n % 6}" for n, path in enumerate(files)]
    for number, path in enumerate(files):
        (tmp_path / f"{number}.dcm").write_bytes(dicom(scan(path)))
    (table := tmp_path / "labels.csv").write_text("\n".join(["id,dx,y,patient_id", *rows[::2]]))
    with Owner(server.url, server.token, tmp_path / "home", reporter=(notes := Notes())) as owner:
        owner.upload(DataSource(table, label_column="dx"), name="scans", options=QUICK, epochs=1)
        assert "groups from 'patient_id'" in notes.texts[0]
        table.write_text("\n".join(["id,dx,y,patient_id", *rows]))
        owner.add(table, name="scans")
        sides = {(photo.group, photo.split) for photo in owner.home.plan("scans").photos}
        assert (len(sides), len({split for _, split in sides})) == (6, 2)
        with Client(owner.invite("scans")) as client:
            queries = [dicom(scan(files[0])), scan(files[0], 32767), scan(files[0]) * 16.0, None]
            plain, spoiled, *refused = client.predict_many(queries)
        owner.delete("scans")
    assert isinstance(plain, Prediction) and plain.label in COLOURS
    assert spoiled.confidence == pytest.approx(plain.confidence, abs=0.01)
    assert [type(each) for each in refused] == [PhotoError] * 2
