"""The two promises: what a release stored still opens, and programs written for it still run.

Everything is written by the released code itself, so no fixture can drift from what users have.
"""

import importlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file

from holdings import assert_holds
from parties import ROOT, TINY, Party, Server, wait_for, write_photos
from release import Release
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_server.serving.runner import Runner
from veilvit_shared.nn.hardware import processor
from veilvit_shared.protocol.messages import Serving

MODELS = {
    # On photos this easy, the default recipe may train only the head, which has no watermark.
    "mosaic": ["--patch-size=32", "--recipe=paper", "--epochs=2"],
    "paper": ["--scheme=paper", "--epochs=1"],
}
PASSPHRASE = "kept since the release"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stored(photos, tmp_path_factory):
    """A folder that the release filled, with today's server running on its data."""
    folder, release = tmp_path_factory.mktemp("stored"), Release(tmp_path_factory.mktemp("code"))
    shutil.copytree(photos, folder / "photos")
    # In fp32, so that answers can be compared closely. int8 has a test of its own.
    server = Server(folder, checkpoint_seconds=0, precision="fp32")
    todays_environment = dict(server.party.environment)
    release.adopt(server.party)
    with server.start():
        settings = {"server": server.url, "token": server.token, "home": folder / "home"}
        owner = release.party("owner", folder, passphrase=PASSPHRASE, **settings)
        client, answers = release.party("client", folder), {}
        for name, flags in MODELS.items():
            owner.json("train", "photos", f"--name={name}", f"--backbone={TINY}", *flags)
            owner.json("invite", name, f"--out={name}.invite")
            answers[name] = predict(client, name)
        owner.json("export-keys", "paper", "--out=paper.keys")
        owner.json("download", "mosaic", "--decrypt", "--out=mosaic.safetensors")
        commitment = owner.json("watermark", "register", "mosaic", "photos")["commitment_file"]
        flags = (f"--backbone={TINY}", "--patch-size=32", "--epochs=5", "--detach")
        owner.json("train", "photos", "--name=unfinished", *flags)
        with server.http() as http:
            job = "/v1/models/unfinished"
            wait_for(lambda: http.get(job).json()["job"]["progress"]["fraction"] > 0.1)
    server.party.environment = todays_environment
    with server.start(), Owner(**settings) as todays_owner:
        yield SimpleNamespace(
            folder=folder,
            server=server,
            release=release,
            settings=settings,
            answers=answers,
            commitment=commitment,
            owner=todays_owner,
        )


def predict(client, name):
    return client.json_lines("predict", f"--invite={name}.invite", "photos/test")


def assert_same(answers, expected):
    assert [answer["label"] for answer in answers] == [answer["label"] for answer in expected]
    confidences = [answer["confidence"] for answer in expected]
    assert [answer["confidence"] for answer in answers] == pytest.approx(confidences, abs=0.001)


@pytest.mark.parametrize("name", MODELS)
def test_both_clients_get_the_released_answers_from_todays_server(stored, name):
    # Answers that are all alike would prove nothing. With some keys, one label wins every photo.
    labels, confidences = (
        [a[key] for a in stored.answers[name]] for key in ("label", "confidence")
    )
    assert len(set(labels)) > 1 or np.ptp(confidences) > 0.01
    for client in (Party("client", stored.folder), stored.release.party("client", stored.folder)):
        assert_same(predict(client, name), stored.answers[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_photo_is_sent_as_the_release_sent_it(stored, name):
    """In mosaic, any difference would give the server a second view of the photo."""
    clients = (Party("client", stored.folder), stored.release.party("client", stored.folder))
    for number, client in enumerate(clients):
        client.json("encrypt", f"--invite={name}.invite", "photos", f"--out={name}-{number}")
    now, then = ((stored.folder / f"{name}-{number}").read_bytes() for number in (0, 1))
    assert now == then


QUANTISE = """
import sys, numpy as np
from safetensors.torch import load_file, save_file
from veilvit_shared.architectures import build_network
from veilvit_shared.examples import Examples
from veilvit_shared.messages import NetworkSpec
from veilvit_shared.quantising import quantise
network = build_network(NetworkSpec.model_validate_json(sys.argv[1]), load_file("weights"))
tiles = np.load("tiles.npy")
save_file(quantise(network, Examples(tiles, np.arange(len(tiles)) % 2)), "int8")
"""


@pytest.mark.skipif(not processor().int8, reason="int8 needs an x86 processor")
def test_the_releases_int8_layers_run_in_todays_runtime(stored, tmp_path):
    spec = stored.owner.status("paper").network
    stored.owner.download("paper", tmp_path / "weights", version=1)
    with Client(stored.folder / "paper.invite") as client:
        tiles = np.stack([client.encrypt(p) for p in stored.folder.glob("photos/test/*/*")])
        exact = client.logits(tiles)
    np.save(tmp_path / "tiles.npy", tiles)
    environment = stored.release.party("owner", tmp_path).environment
    command = [sys.executable, "-c", QUANTISE, spec.model_dump_json()]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    files = (load_file(tmp_path / name) for name in ("weights", "int8"))
    rounded = Runner(spec, *files, Serving(precision="int8"), processor())(tiles)["logits"]
    assert 1e-4 < (rounded - exact).std() < 0.1 * exact.std()


def test_a_job_that_the_release_began_resumes(stored):
    job = stored.owner.train(name="unfinished").job
    assert any(event.text.startswith("Resumed from a checkpoint") for event in job.events)
    assert stored.owner.evaluate("unfinished", stored.folder / "photos").accuracy > 2 / 3


def test_keys_plans_and_shards_open(stored):
    before = stored.owner.status("paper")
    assert stored.owner.train(stored.folder / "photos", name="paper") == before
    more = write_photos(stored.folder / "more", 1, seed=2)
    grown = stored.owner.add(more, name="paper")
    assert [version.images for version in grown.versions] == [24, 27]
    stored.owner.rollback("paper")


def test_sync_and_forget_work_on_a_released_model(stored, tmp_path):
    owner, photos = stored.owner, stored.folder / "photos" / "train"
    before = assert_holds(stored.server, owner, "unfinished", photos)
    shutil.copytree(photos, changed := tmp_path / "changed")
    forgotten, removed, moved, *_ = sorted(changed.glob("azure-7/*"))
    forgotten.unlink()
    owner.forget("unfinished", photos / "azure-7" / forgotten.name, detach=True)
    assert_holds(stored.server, owner, "unfinished", changed)
    removed.unlink()
    moved.rename(changed / "crimson-kestrel" / "moved.jpg")
    write_photos(changed, 1, seed=3)
    model = owner.sync(changed, name="unfinished", epochs=1)
    assert len(assert_holds(stored.server, owner, "unfinished", changed)) > len(before)
    assert [version.images for version in model.versions] == [25]


def test_a_key_export_opens(stored, tmp_path):
    settings = stored.settings | {"home": tmp_path, "passphrase": PASSPHRASE}
    owner = Party("owner", stored.folder, **settings)
    assert owner.json("import-keys", "paper.keys") == {"name": "paper"}
    owner.json("invite", "paper", "--out=imported.invite")
    assert_same(predict(Party("client", stored.folder), "imported"), stored.answers["paper"])


def test_a_watermark_record_verifies(stored):
    owner = Party("owner", stored.folder, **stored.settings)
    suspect = ("mosaic", "mosaic.safetensors", f"--commitment={stored.commitment}")
    found = owner.json("watermark", "verify", *suspect)
    assert (found["match"], found["bit_error_rate"], found["identical"]) == (True, 0, True)


def test_the_released_owner_can_use_todays_server(stored):
    owner = stored.release.party("owner", stored.folder, **stored.settings)
    assert {model["name"] for model in owner.json("list")} == {*MODELS, "unfinished"}
    assert owner.json("evaluate", "mosaic", "photos")["images"] == 9


def test_the_released_client_refuses_a_tiling_that_it_would_get_wrong(stored):
    options = Options(backbone=TINY, patch_size=32)
    stored.owner.upload(stored.folder / "photos", name="new", options=options)
    stored.owner.invite("new", stored.folder / "new.invite")
    stored.owner.delete("new")
    client = stored.release.party("client", stored.folder)
    assert "that this version reads" in client.error("predict", "--invite=new.invite", "photos")


def test_the_released_manuals_examples_run(stored, tmp_path, monkeypatch):
    [answer, *_] = stored.answers["mosaic"]
    copies = {
        "flowers.invite": stored.folder / "mosaic.invite",
        "flowers.safetensors": stored.folder / "mosaic.safetensors",
        "rose.jpg": stored.folder / answer["file"],
        "tulip.heic": ROOT / "tests" / "shared" / "cat-1.heic",
    }
    for name, source in copies.items():
        shutil.copy(source, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    exec(stored.release.example("docs/client.md", "predict_many"), queried := {})
    assert queried["answer"].label == answer["label"]
    exec(stored.release.example("docs/owner.md", "timm.create_model"), local := {})
    assert local["confidences"][answer["label"]] == pytest.approx(answer["confidence"], abs=0.05)
    with Client("flowers.invite") as client:
        assert client.logits(client.encrypt("rose.jpg")[None]).shape == (1, 3)


@pytest.mark.parametrize(
    "path",
    [
        "veilvit_owner.audit.run.audit",
        "veilvit_owner.dry_run.dry_run",
        "veilvit_owner.key_bundles.export_keys",
        "veilvit_owner.key_bundles.import_keys",
        "veilvit_owner.watermark.verification.verify",
        "veilvit_shared.photos.read_for",
    ],
)
def test_the_released_import_paths_stay(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(importlib.import_module(module), name))
