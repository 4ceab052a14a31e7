"""A model that follows its photos: relabelled, erased, given a class, and compared."""

import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

from holdings import QUICK, assert_holds, encrypted, found_in
from parties import TINY, Notes, Party, wait_for, wiretap, write_photos
from veilvit_client import Client
from veilvit_owner import Options, Owner, export_keys, import_keys, load_exported
from veilvit_owner.keystore.plan import Plan, PlannedPhoto, spell_path
from veilvit_owner.workflow.forgetting import find_photos
from veilvit_server.worker.comparison import compare
from veilvit_shared.errors import InputError, KeyMismatchError, NotFoundError, TrainingError

AMBER = {"amber": (230, 200, 30)}


@pytest.fixture
def folder(tmp_path):
    return write_photos(tmp_path / "photos", 5, named_by_class=True)


@pytest.fixture
def owner(server, tmp_path):
    with Owner(server.url, server.token, tmp_path / "home", reporter=(notes := Notes())) as owner:
        owner.said = lambda text: any(text in each for each in notes.texts)
        yield owner
        owner.delete("m")


@pytest.fixture
def cli(server, tmp_path):
    return Party("owner", tmp_path, server=server.url, token=server.token, home="home")


def test_sync_shows_asks_and_sends_only_what_changed(server, owner, cli, folder, tmp_path):
    owner.train(folder, name="m", options=QUICK, epochs=1)
    splits = assert_holds(server, owner, "m", folder)
    gone, moved, renamed, *_ = (p for p in folder.glob("azure-7/*") if splits[p.name] == "train")
    gone.unlink()
    assert owner.add(folder, name="m").served_version == 1
    assert owner.said("1 of the model's photos are not in")
    moved = moved.rename(folder / "crimson-kestrel" / moved.name)
    with pytest.raises(InputError, match=r"was sent as 'azure-7'.*sync"):
        owner.add(folder, name="m")
    renamed.rename(renamed.with_name("renamed.jpg"))
    [new] = write_photos(tmp_path / "new", 1, seed=3).glob("azure-7/*")
    new = new.rename(folder / "azure-7" / "new.jpg")
    asked = cli.run("sync", "photos", "--name=m")
    for line in (
        f"add     {new}",
        f"remove  {gone}",
        f"{moved} (azure-7 to crimson-kestrel)",
        "--yes",
    ):
        assert line in asked.stderr
    assert (asked.returncode, owner.status("m").revision) == (1, 1)
    with wiretap(server.url) as (url, streams):
        done = cli.json("sync", "photos", "--name=m", "--yes", f"--server={url}")
    assert [done[key] for key in ("added", "removed", "relabelled", "served_version")] == [
        1,
        1,
        1,
        2,
    ]
    requests = b"".join(stream for stream in streams if not stream.startswith(b"HTTP"))
    assert 1 < len(requests) / len(encrypted(owner, "m", new)) < 1.5
    for path in folder.glob("*/*"):
        digest = hashlib.sha256(path.read_bytes())
        assert not any(x in requests for x in (digest.digest(), digest.hexdigest().encode()))
    after = assert_holds(server, owner, "m", folder)
    assert all(after[name] == splits[name] for name in after.keys() & splits.keys())
    assert [v.learned_from_removed for v in owner.status("m").versions] == [True, False]
    assert owner.sync(folder, name="m", confirm=pytest.fail).served_version == 2
    # Its record outlived the removal, so the versions that learned from it can still be erased.
    export_keys(owner.home, "m", tmp_path / "before.keys", "a passphrase")
    model = owner.forget("m", gone)
    assert ([v.number for v in model.versions], model.job.revision, model.revision) == ([2], 3, 3)
    import_keys(owner.home, tmp_path / "before.keys", "a passphrase")
    assert not found_in(owner.home.root, gone.name.encode())


def test_forget_leaves_nothing_of_a_photo(server, owner, cli, folder, tmp_path):
    options = Options(backbone=TINY, patch_size=32)
    owner.train(folder, name="m", options=options, epochs=1)
    batch = write_photos(tmp_path / "batch", 1, seed=4)
    owner.add(batch, name="m")
    owner.evaluate("m", batch)  # which remembers their scenes
    [photo] = batch.glob("azure-7/*")
    digest, tiles = hashlib.sha256(photo.read_bytes()), encrypted(owner, "m", photo)
    photo = photo.rename(photo.with_name("erase-me.jpg"))
    owner.add(batch, name="m", epochs=1000, detach=True)
    wait_for(lambda: owner.status("m").job.progress.fraction)
    traces = (b"erase-me", digest.digest(), digest.hexdigest().encode())
    assert found_in(server.data, tiles)
    assert all(found_in(owner.home.root, trace) for trace in traces)
    photo.unlink()
    assert "no record of" in cli.error("forget", "m", "batch/azure-7/erase-me.jpg", "typo.jpg")
    result = cli.run("forget", "m", "batch/azure-7/erase-me.jpg")
    assert (result.returncode, "dishonest server may keep" in result.stderr) == (0, True)
    assert not found_in(server.data, tiles)
    assert not any(found_in(owner.home.root, trace) for trace in traces)
    assert_holds(server, owner, "m", folder, batch)
    model = owner.status("m")
    # The first version came before the photo did.
    assert ([v.number for v in model.versions], model.served_version) == ([1, 3], 3)
    with Client(owner.invite("m"), home=owner.home.root) as client, client._guard.recent.locked():
        assert len(client._guard.recent.candidates(np.zeros(18), 9, 9)) == 2
    with pytest.raises(TrainingError, match="too few photos are left"):
        owner.forget("m", [folder, batch])
    assert sum(owner.status("m").images.values()) == 0
    few = write_photos(tmp_path / "few", 2, seed=8)
    assert [version.number for version in owner.add(few, name="m").versions] == [4]


def test_a_near_duplicate_of_a_removed_photo_stays_out_of_mosaic(server, owner, folder):
    owner.upload(folder, name="m", options=Options(backbone=TINY, patch_size=32))
    first = next(folder.glob("azure-7/*"))
    Image.open(first).crop((9, 0, 256, 240)).save(first.with_name("second-shot.jpg"))
    first.unlink()
    assert sum(owner.sync(folder, name="m", detach=True).images.values()) == 14
    assert owner.said("second-shot.jpg: a near-duplicate of")


def test_photos_to_forget_are_found_by_place_content_or_name(tmp_path, monkeypatch):
    sent = {"a/1.jpg": b"one", "a/caf\u00e9.jpg": b"two", "b/1.jpg": b"three", "b/copy.jpg": b"one"}
    photos = [
        PlannedPhoto(
            id=name,
            paths=[spell_path(tmp_path / name), spell_path(tmp_path / "b" / f"was-{len(name)}")],
            sha256=hashlib.sha256(content).hexdigest(),
            label=name[0],
            split="train",
        )
        for name, content in sent.items()
    ]
    plan = Plan(
        server="", source="", contents=[], keep_near_duplicates=True, epochs=1, photos=photos
    )
    (tmp_path / "elsewhere.jpg").write_bytes(b"three")

    def found(file):
        return {photo.id for photo in find_photos(plan, [type(tmp_path)(file)])}

    assert found(tmp_path / "a/1.jpg") == {"a/1.jpg", "b/copy.jpg"}
    assert found(tmp_path / "elsewhere.jpg") == found("b/1.jpg") == {"b/1.jpg"}
    assert (
        found(tmp_path / "b/../a/cafe\u0301.jpg") == found("caf\u00e9.jpg") == {"a/caf\u00e9.jpg"}
    )
    assert found(tmp_path / "a") == sent.keys() - {"b/1.jpg"}
    with pytest.raises(InputError, match="could be"):
        found("1.jpg")
    with pytest.raises(InputError, match=r"no record of.*Did you mean .*b/copy.jpg"):
        found("c/copy.jpg")
    assert found(tmp_path / "b/was-10") >= {"a/caf\u00e9.jpg"}
    assert "a/caf\u00e9.jpg" not in found(tmp_path / "b")  # it has been moved out of there
    (tmp_path / "ward-2" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "ward-2")
    for elsewhere in ("b/1.jpg", ""):
        with pytest.raises(InputError, match="Nothing was erased"):
            found(elsewhere)


def test_a_new_class_never_gets_a_wrong_name(server, owner, cli, folder, tmp_path):
    owner.train(folder, name="m", options=QUICK, epochs=1)
    old, amber = owner.invite("m"), write_photos(tmp_path / "amber", 5, seed=7, classes=AMBER)
    shutil.copytree(amber / "amber", tmp_path / "typo" / "Azure-7")
    with pytest.raises(InputError, match="only in case or spacing"):
        owner.add(tmp_path / "typo", name="m")
    owner.add(amber, name="m")
    yellow, blue = next(amber.glob("*/*")), next(folder.glob("azure-7/*"))
    with Client(old) as earlier, Client(new := owner.invite("m")) as later:
        assert (later.predict(yellow).label, later.predict(blue).version) == ("amber", 2)
        with pytest.raises(KeyMismatchError, match=r"new classes.*new invitation"):
            earlier.predict(blue)
        with (
            Client(old.model_copy(update={"token": new.token})) as mixed,
            pytest.raises(KeyMismatchError, match="new invitation"),
        ):
            mixed.predict(blue)
        owner.rollback("m")
        for client in (earlier, later):
            assert (client.predict(blue).label, client.predict(blue).version) == ("azure-7", 1)
    owner.rotate("m")
    shutil.copytree(amber, folder, dirs_exist_ok=True)
    first, second = cli.json("compare", "m", "photos")["versions"]
    assert (first["accuracy_by_class"]["amber"], second["accuracy"]) == (0, 1)
    assert cli.json("evaluate", "m", "photos", "--version=2") == second
    for version, classes in ((1, 3), (2, 4)):
        owner.download("m", out := tmp_path / f"{version}.weights", decrypt=True, version=version)
        exported = load_exported(out)
        assert (len(exported.classes), exported.predict(blue).label) == (classes, "azure-7")
    owner.report("m", tmp_path / "report.html", audit=False, version=2)
    assert "Version 2, made from 20 photos, is not served" in (tmp_path / "report.html").read_text()
    with pytest.raises(NotFoundError, match="no version 7"):
        owner.evaluate("m", folder, version=7)
    (folder / "azure-7").rename(folder / "blue")
    owner.sync(folder, name="m")
    with Client(owner.invite("m")) as client:
        top = client.predict(folder / "blue" / blue.name, top=5).top
    assert (top[0].label, top[-1].label, top[-1].confidence) == ("blue", "azure-7", 0)


def test_a_clearly_worse_version_is_kept_but_not_served(owner, cli, tmp_path):
    write_photos(tmp_path / "photos" / "val", 6, seed=1)
    train = write_photos(tmp_path / "photos" / "train", 4)
    owner.train(tmp_path / "photos", name="m", options=QUICK, epochs=1)
    for old, new in (("azure-7", "x"), ("crimson-kestrel", "azure-7"), ("x", "crimson-kestrel")):
        (train / old).rename(train / new)
    model = owner.sync(tmp_path / "photos", name="m")
    assert ([v.number for v in model.versions], model.served_version) == ([1, 2], 1)
    assert owner.said("Version 2 is kept but not served")
    model = owner.forget("m", next(train.glob("*/*")))
    assert (model.served_version, owner.said("Version 1 learned from forgotten")) == (1, True)
    model = cli.json("promote", "m")
    assert ([v["number"] for v in model["versions"]], model["served_version"]) == ([3], 3)


@pytest.mark.parametrize(
    ("lost", "won", "photos", "worse"),
    [
        (4, 0, 10, False),
        (5, 0, 10, True),
        (14, 9, 140, False),
        (16, 4, 140, True),
        (9, 0, 2000, False),
    ],
)
def test_only_a_loss_beyond_chance_is_clear(lost, won, photos, worse):
    served, new = np.ones((2, photos), bool)
    new[:lost], served[lost : lost + won] = False, False
    assert compare(1, served, new).clearly_worse == worse
