"""Mistakes get one clear line, and no traceback."""

import json
import socket
import subprocess
import sys

import pytest

from parties import TINY, Party, write_photos


@pytest.fixture
def cli(server, tmp_path):
    return Party("owner", tmp_path, server=server.url, token=server.token, home="keys")


@pytest.fixture
def client(invitation, tmp_path):
    invitation.save(tmp_path / "invitation")
    return Party("client", tmp_path)


def test_a_wrong_token(cli, photos):
    assert "does not accept this token" in cli.error("train", photos, "--name=m", "--token=wrong")
    assert "no token has" in cli.error("list", "--token=wröng")
    assert not list(cli.folder.glob("keys/**/*.json"))


def test_no_token(tmp_path):
    assert "Set VEILVIT_TOKEN" in Party("owner", tmp_path).error("list")


def test_an_unreachable_server(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert f"Can't reach the server at {url}" in cli.error("list", f"--server={url}")
    assert "Write it like" in cli.error("list", "--server=localhost:8420")


def test_an_unknown_backbone(cli, photos):
    assert "Unknown backbone 'resnet'" in cli.error(
        "train", photos, "--name=m", "--backbone=resnet"
    )


def test_an_empty_or_missing_folder(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no photos" in cli.error("train", "empty", "--name=m")
    assert "does not exist" in cli.error("train", "absent", "--name=m")
    assert "does not exist" in cli.error("audit", "absent")


def test_a_single_class(cli, tmp_path):
    write_photos(tmp_path / "cats", 3, classes={"cat": (1, 2, 3)})
    assert "only one class (cat)" in cli.error("train", "cats", "--name=m", f"--backbone={TINY}")


def test_bad_names_and_unknown_models(cli, photos):
    assert "can't be a model's name" in cli.error("train", photos, "--name=../up")
    assert "no keys for a model 'm'" in cli.error("train", "--name=m")
    assert "has no model 'm'" in cli.error("status", "m")


def test_a_port_in_use(server, tmp_path):
    port = server.url.rpartition(":")[2]
    assert "Choose another" in Party("server", tmp_path).error("serve", f"--port={port}")


def test_a_file_that_is_no_invitation(client, photos):
    photo = next(photos.rglob("*.jpg"))
    assert "is not an invitation" in client.error("predict", f"--invite={photo}", photo)
    assert "Can't read absent" in client.error("predict", "--invite=absent", photo)


def test_an_unreadable_photo_costs_only_its_own_line(client, photos):
    (client.folder / "bad\x1b[2J.jpg").write_bytes(b"")
    arguments = ("predict", "--invite=invitation", "bad\x1b[2J.jpg", next(photos.rglob("*.jpg")))
    result = client.run(*arguments, "--json")
    bad, good = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, set(bad)) == (1, {"file", "error"})
    assert set(good) == {"file", "label", "confidence", "top", "version", "familiar"}
    assert client.run(*arguments).stdout.startswith(r"bad\x1b[2J.jpg")


def run_without(modules, party, *arguments, folder):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({modules!r})); "
        f"from veilvit_{party}.__main__ import main; main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_base_install_is_enough_for_the_client_alone(client, photos):
    extras = ["torch", "timm", "fastapi", "uvicorn", "sqlalchemy", "pydantic_settings", "scipy"]
    query = ("predict", "--invite=invitation", photos / "test" / "azure-7")
    result = run_without(extras, "client", *query, folder=client.folder)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 3)
    for party in ("owner", "server"):
        [line] = run_without(extras, party, "--help", folder=client.folder).stderr.splitlines()
        assert f'pip install ".[{party}]"' in line
