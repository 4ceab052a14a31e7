"""A model's life through the Python API: interrupted, picked up, cancelled and deleted."""

import re
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from skimage import data

from aligned import form
from parties import TINY, Notes, Party, wait_for, wiretap, write_photos
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_shared.cipher.paper import Paper
from veilvit_shared.errors import (
    ConflictError,
    InputError,
    KeyMismatchError,
    NotFoundError,
    TrainingError,
)

OPTIONS = Options(backbone=TINY)


def test_keys_are_never_overwritten(owner, server, invitation, photos, tmp_path):
    before = owner.home.keys("served"), owner.status("served")
    with pytest.raises(InputError, match="other photos"):
        owner.train(write_photos(tmp_path / "others", 2), name="served", options=OPTIONS)
    with pytest.raises(InputError, match=r"other options \(scheme mosaic\)"):
        owner.train(photos, name="served", options=Options(backbone=TINY, scheme="paper"))
    with pytest.raises(InputError, match="already keys"):
        owner.home.save("served", before[0], owner.home.plan("served"), {})
    with (
        Owner(server.url, server.token, tmp_path / "elsewhere") as stranger,
        pytest.raises(ConflictError, match="keys are not on this machine"),
    ):
        stranger.train(photos, name="served")
    assert owner.train(photos, name="served", options=OPTIONS, epochs=2) == before[1]
    assert owner.home.keys("served") == before[0]


def test_queries_are_answered_during_training_which_can_be_cancelled(
    owner, server, invitation, photos, tmp_path, request
):
    owner.train(photos, name="long", options=OPTIONS, epochs=1000, detach=True)
    request.addfinalizer(lambda: owner.delete("long"))  # or a failure would hold up the trainer
    wait_for(lambda: owner.status("long").job.progress.seconds_left)
    with Client(invitation) as client:
        assert client.predict(next(photos.glob("test/azure-7/*"))).label == "azure-7"
    with pytest.raises(ConflictError, match="already training"):
        owner.train(name="long", epochs=2)

    home = owner.home.folder("long").parents[1]
    cli = Party("owner", tmp_path, server=server.url, token=server.token, home=home)
    following = cli.start("train", "--name=long")
    assert following.stderr.readline().startswith("Epoch 1 of 1000")
    following.send_signal(signal.SIGINT)
    assert "train --name long" in following.communicate(timeout=60)[1]
    assert cli.json("status", "long")["state"] == "running"
    assert "long" in cli.run("list").stdout
    assert cli.json("cancel", "long")["state"] == "cancelled"
    assert not owner.status("long").served
    assert owner.train(name="long", epochs=1).served


def test_a_failed_job_names_its_cause_and_the_served_model_stays(owner, server, photos):
    before = server.stored()
    owner.train(photos, name="damaged", options=OPTIONS, epochs=1)
    next(path for path in server.stored() - before if b"tiles" in path.read_bytes()[:200]).unlink()
    with pytest.raises(TrainingError, match="failed: The server's storage lacks a file"):
        owner.train(name="damaged", epochs=2)
    assert owner.evaluate("damaged", photos).images == 9
    assert owner.status("damaged").served_version == 1
    owner.delete("damaged")


def test_delete_clears_the_server_and_a_stale_key_is_refused(owner, server, photos, tmp_path):
    before = set(server.data.rglob("*.safetensors"))
    owner.train(photos, name="reborn", options=OPTIONS, epochs=1)
    stale, old_home = owner.invite("reborn"), tmp_path / "old"
    shutil.copytree(owner.home.folder("reborn"), old_home / "models" / "reborn")
    (server.data / "files" / f"{'0' * 32}.safetensors").write_bytes(b"unknown to the database")
    kept = owner.delete("reborn")
    assert stale.key_id in (kept / "keys.json").read_text()
    assert [path.name for path in kept.iterdir()] == ["keys.json"]
    assert set(server.data.rglob("*.safetensors")) == before

    owner.train(photos, name="reborn", options=OPTIONS, epochs=1)
    photo, fresh = next(photos.rglob("*.jpg")), owner.invite("reborn")
    assert fresh.cipher.key.secret == stale.cipher.key.secret  # so the photos gave no second view
    assert fresh.cipher.key.values != stale.cipher.key.values
    with Client(stale) as client, pytest.raises(KeyMismatchError, match=r"stale.*'reborn'"):
        client.predict(photo)
    with (
        Client(stale.model_copy(update={"token": fresh.token})) as client,
        pytest.raises(KeyMismatchError, match=f"{stale.key_id}.*'reborn'"),
    ):
        client.predict(photo)
    with Owner(server.url, server.token, old_home) as old, pytest.raises(KeyMismatchError):
        old.download("reborn", tmp_path / "weights", decrypt=True)


def test_unreadable_photos_are_named_and_left_out(server, tmp_path):
    folder, reporter = write_photos(tmp_path / "photos", 3), Notes()
    whole = next(folder.rglob("*.jpg")).read_bytes()
    (folder / "azure-7" / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (folder / "azure-7" / "._fork.jpg").write_bytes(b"resource fork")
    with Owner(server.url, server.token, tmp_path / "home", reporter=reporter) as owner:
        assert sum(owner.upload(folder, name="gaps", options=OPTIONS).images.values()) == 9
    [warning] = [text for text in reporter.texts if "Left out" in text]
    assert "cut.jpg" in warning
    assert "truncated" in warning


def test_near_duplicates_are_left_out_of_mosaic_alone(server, tmp_path):
    folder, reporter = write_photos(tmp_path / "photos", 3), Notes()
    photo = Image.open(next(folder.glob("azure-7/*")))
    photo.crop((9, 0, 256, 240)).save(folder / "azure-7" / "second-shot.jpg")
    choices = {
        "thinned": OPTIONS,
        "kept": Options(backbone=TINY, keep_near_duplicates=True),
        "whole": Options(backbone=TINY, scheme="paper"),
    }
    with Owner(server.url, server.token, tmp_path / "home", reporter=reporter) as owner:
        sent = [owner.upload(folder, name=name, options=each) for name, each in choices.items()]
    assert [sum(model.images.values()) for model in sent] == [9, 10, 10]
    assert sum("second-shot.jpg: a near-duplicate of" in text for text in reporter.texts) == 1
    assert sum(text.startswith("Estimate: ") for text in reporter.texts) == 2
    assert reporter.texts.count(Paper.warning) == 1


def test_a_class_of_one_scene_stops_the_upload(owner, tmp_path):
    folder = write_photos(tmp_path, 1)
    for number in range(4):
        shutil.copy(next(folder.glob("azure-7/patient*")), folder / "azure-7" / f"{number}.jpg")
    with pytest.raises(InputError, match=r"4 of 5 photos.*--keep-near-duplicates"):
        owner.upload(folder, name="one-scene", options=OPTIONS)


def test_forms_stop_the_upload_unless_the_owner_accepts_what_a_server_gets(owner, photos, tmp_path):
    shutil.copytree(photos / "train", mixed := tmp_path / "mixed")
    (tmp_path / "forms" / "azure-7").mkdir(parents=True)
    for seed in range(6):
        Image.fromarray(form(seed)).save(tmp_path / "forms" / "azure-7" / f"{seed}.png")
    shutil.copytree(tmp_path / "forms" / "azure-7", mixed / "intake")
    with pytest.raises(
        InputError, match=r"'intake' share one layout.* \d\d% .*--keep-shared-layout"
    ):
        owner.upload(mixed, name="forms", options=OPTIONS)
    assert not owner.home.has("forms")
    assert "forms" not in [model.name for model in owner.models()]
    accepted = owner.upload(mixed, name="forms", options=replace(OPTIONS, keep_shared_layout=True))
    assert sum(accepted.images.values()) == 30
    owner.delete("forms")
    before = owner.upload(photos, name="forms", options=OPTIONS)
    with pytest.raises(InputError, match="share one layout"):
        owner.add(tmp_path / "forms", name="forms")
    assert owner.upload(name="forms").images == before.images
    owner.delete("forms")


def test_delete_at_the_wrong_server_keeps_the_keys(owner, server, invitation, tmp_path):
    shutil.copytree(owner.home.folder("served"), tmp_path / "models" / "elsewhere")
    with wiretap(server.url) as (url, _), Owner(url, server.token, tmp_path) as misled:
        with pytest.raises(NotFoundError, match=f"made for {server.url}"):
            misled.delete("elsewhere")
        assert misled.home.has("elsewhere")


def test_the_owner_is_told_when_classes_differ_only_in_layout(server, tmp_path, seeded):
    """Mosaic throws away where things are, so it can't tell these two classes apart."""
    random, reporter = np.random.default_rng(0), Notes()
    for label in ("cat above", "cat below"):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for number in range(20):
            corners = random.integers(0, 50, (2, 2))
            sources = (data.chelsea()[100:, 60:], data.coffee()[100:, 150:])
            halves = [
                p[y : y + 125, x : x + 250] for p, (y, x) in zip(sources, corners, strict=True)
            ]
            pixels = np.vstack(halves[:: 1 if label == "cat above" else -1])
            Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{number}.png")
    options = Options(backbone=TINY, keep_near_duplicates=True, keep_shared_layout=True)
    with Owner(server.url, server.token, tmp_path / "home", reporter=reporter) as owner:
        model = owner.upload(tmp_path / "photos", name="layout", options=options)
    [estimate] = [text for text in reporter.texts if text.startswith("Estimate: ")]
    assert int(re.search(r"to (\d+) points", estimate)[1]) >= 15
    assert Paper.warning in estimate
    assert model.network.positions == "arbitrary"  # it never changes scheme by itself


def test_evaluate_matches_classes_by_name(owner, invitation, photos, tmp_path):
    shutil.copytree(photos / "test" / "crimson-kestrel", tmp_path / "crimson-kestrel")
    shutil.copytree(photos / "test" / "crimson-kestrel", tmp_path / "azure-7")
    result = owner.evaluate("served", tmp_path)
    assert (result.accuracy, result.accuracy_by_class) == (
        0.5,
        {"azure-7": 0, "crimson-kestrel": 1},
    )
    assert (result.uploaded, owner.evaluate("served", photos / "train").uploaded) == (0, 24)
    (tmp_path / "azure-7").rename(tmp_path / "teal")
    with pytest.raises(InputError, match="no class 'teal'"):
        owner.evaluate("served", tmp_path)


def test_files_are_written_once(owner, invitation, tmp_path):
    owner.download("served", tmp_path / "weights")
    assert load_file(tmp_path / "weights")["head.weight"].shape == (3, 192)
    with pytest.raises(InputError, match="already exists"):
        owner.invite("served", tmp_path / "weights")
    assert owner.invite("served", server_url="https://localhost:9").server == "https://localhost:9"
