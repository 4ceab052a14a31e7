"""The three parties as separate processes in separate folders, with every byte recorded."""

import json
import shutil
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file as load_arrays

from leaks import files_under, find_leaks, secrets_of
from parties import ROOT, TINY, Party, Server, wiretap
from veilvit_client import Invitation
from veilvit_owner import InputError, Options, Owner, load_exported
from veilvit_owner.keystore.home import Home
from veilvit_shared.cipher import Mosaic

FLAGS = {
    "mosaic": [],
    "paper": ["--scheme=paper", "--fixed-blocks=49", "--fixed-pixels=192"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One of its own, so that its whole folder can be searched quickly."""
    running = Server(tmp_path_factory.mktemp("server"), precision="fp32").start()
    yield running
    running.stop()


@pytest.fixture(scope="module", params=FLAGS)
def run(request, server, photos, tmp_path_factory):
    name, root = request.param, tmp_path_factory.mktemp("parties")
    with wiretap(server.url) as (url, traffic):
        owner = Party("owner", root / "owner", server=url, token=server.token, home="keys")
        client = Party("client", root / "client")
        shutil.copytree(photos, owner.folder / "photos")
        shutil.copytree(photos / "test", client.folder / "queries")
        owner.json(
            "train", "photos", f"--name={name}", f"--backbone={TINY}", "--epochs=2", *FLAGS[name]
        )
        owner.json("invite", name, "--out=invitation")
        shutil.move(owner.folder / "invitation", client.folder)
        owner.json("download", name, "--out=plain.safetensors", "--decrypt")
        result = SimpleNamespace(
            owner=owner,
            client=client,
            traffic=traffic,
            keys=Home(owner.folder / "keys").keys(name),
            answers=client.json_lines("predict", "--invite=invitation", "queries"),
            evaluation=owner.json("evaluate", name, "photos"),
        )
        yield result
        owner.json("delete", name)


def test_the_client_gets_right_answers(run):
    assert len(run.answers) == 9
    for answer in run.answers:
        assert answer["label"] == answer["file"].split("/")[1]
        assert answer["top"][0] == {key: answer[key] for key in ("label", "confidence")}
    assert (run.evaluation["accuracy"], run.evaluation["images"]) == (1, 9)


def test_the_documented_example_gives_the_served_answers_in_plain_timm(run, monkeypatch):
    guide = (ROOT / "docs" / "owner.md").read_text()
    example = guide.rpartition("```python\n")[2].partition("```")[0]
    monkeypatch.chdir(run.client.folder)
    shutil.copy(run.owner.folder / "plain.safetensors", "flowers.safetensors")
    shutil.copy("invitation", "flowers.invite")
    for answer in run.answers[::3]:
        shutil.copy(answer["file"], "rose.jpg")
        exec(example, found := {})
        served = {score["label"]: score["confidence"] for score in answer["top"]}
        local = {score.label: score.confidence for score in found["answer"].top}
        assert served == pytest.approx(local, abs=1e-4)
        assert load_exported("flowers.safetensors").predict("rose.jpg").label == answer["label"]
    for other in ("flowers.invite", "absent"):
        with pytest.raises(InputError, match="not a decrypted veilvit model"):
            load_exported(other)


def test_encrypt_saves_exactly_what_was_sent(run):
    run.client.json("encrypt", "--invite=invitation", "queries", "--out=sent")
    tiles = load_arrays(run.client.folder / "sent")["tiles"]
    assert tiles.shape == (9, run.keys.network.tiles, 768)
    assert any(tiles.tobytes() in stream for stream in run.traffic)


def test_nothing_secret_reaches_the_server(run, server, photos):
    seen = [*run.traffic, *files_under(server.folder)]
    assert sum(map(len, run.traffic)) > 40e6  # the model, there and back
    assert sum(path.stat().st_size for path in server.stored()) > 40e6
    assert find_leaks(secrets_of(run.keys, sorted(photos.rglob("*.jpg"))), seen) == set()


def test_tokens_are_stored_only_as_hashes(run, server):
    invitation = Invitation.load(run.client.folder / "invitation")
    holders = [
        path.name
        for path in server.folder.rglob("*")
        for token in (server.token, invitation.token)
        if path.is_file() and token.encode() in path.read_bytes()
    ]
    assert holders == ["owner-token"]


def test_secret_files_are_private_and_the_invitation_has_no_model_key(run, server):
    invitation = run.client.folder / "invitation"
    for path in (invitation, server.data / "owner-token", *run.owner.folder.rglob("*.json")):
        assert path.stat().st_mode & 0o777 == 0o600
    content = json.loads(invitation.read_text())
    assert set(content["cipher"]["key"]) == {"blocks", "values", "secret"}
    assert "model_key" not in content
    assert server.token not in invitation.read_text()


def test_the_search_catches_a_broken_cipher(server, photos, tmp_path, monkeypatch):
    def without_the_pixel_key(cipher, images):
        return cipher.unkeyed_tiles(images)[0].reshape(len(images), -1, 768)

    monkeypatch.setattr(Mosaic, "encrypt", without_the_pixel_key)
    with wiretap(server.url) as (url, traffic), Owner(url, server.token, tmp_path) as owner:
        owner.upload(photos, name="broken", options=Options(backbone=TINY))
        secrets = secrets_of(owner.home.keys("broken"), sorted(photos.glob("train/*/*"))[:4])
        assert find_leaks(secrets, traffic) == {"plain tiles"}
        assert find_leaks(secrets, files_under(server.folder)) == {"plain tiles"}
        owner.delete("broken")


def test_the_search_catches_each_other_kind_of_leak(run, server, photos):
    paths = sorted(photos.rglob("*.jpg"))[:2]
    secrets = secrets_of(run.keys, paths)
    careless = {
        (run.client.folder / "invitation").read_bytes(): {"keys", "class names"},
        paths[0].read_bytes(): {"photo files", "EXIF text"},
        paths[0].name.encode(): {"file names"},
    }
    for body, expected in careless.items():
        with wiretap(server.url) as (url, traffic), server.http() as http:
            http.post(f"{url}/v2/models/{run.keys.cipher.tiling.scheme}/infer", content=body)
        assert find_leaks(secrets, traffic) == expected
