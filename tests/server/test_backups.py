"""Backing up a running server, and what restoring an older state does."""

import shutil
from types import SimpleNamespace

import pytest

from holdings import QUICK, assert_holds, encrypted, found_in
from parties import Party, Server, write_photos
from veilvit_client import Client
from veilvit_owner import Owner
from veilvit_server.settings import Settings
from veilvit_server.store import backups
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files
from veilvit_shared.errors import MissingFileError, TokenError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backed_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backups")
    with (
        Server(folder).start() as server,
        Owner(server.url, server.token, folder / "home") as owner,
    ):
        photos = write_photos(folder / "photos", 4)
        owner.train(photos, name="m", options=QUICK, epochs=1)
        invitation = owner.invite("m")
        assert "Saved 1 models" in server.party.run("backup", "monday").stdout
        yield SimpleNamespace(**locals(), photo=next(photos.glob("azure-7/*")))


def test_a_restore_ends_every_token_unless_told_otherwise(backed_up):
    server, owner = backed_up.server, backed_up.owner
    owner.revoke("m", backed_up.invitation.id)
    assert server.party.run("restore", "monday").returncode == 1  # it asks first
    assert (
        "Every token and invitation has ended" in server.party.run("restore", "monday", "-y").stdout
    )
    with Client(backed_up.invitation) as client:
        for refused in (owner.models, lambda: client.predict(backed_up.photo)):
            with pytest.raises(TokenError):
                refused()
        with server.http((server.data / "owner-token").read_text().strip()) as http:
            assert http.get("/v1/models/m").json()["served"]
        assert "work again" in server.party.run("restore", "monday", "-y", "--keep-tokens").stdout
        assert client.predict(backed_up.photo).label == "azure-7"


def test_the_owners_next_command_undoes_what_a_restore_lost(backed_up, tmp_path):
    server, owner, photos = backed_up.server, backed_up.owner, backed_up.photos
    first, second = (write_photos(tmp_path / f"{seed}", 1, seed) for seed in (1, 2))
    owner.add(first, name="m", detach=True)
    erased = next(p.path for p in owner.home.plan("m").photos if p.split == "train")
    tiles = encrypted(owner, "m", erased)
    erased.rename(tmp_path / "erased")
    owner.forget("m", erased, detach=True)
    server.party.run("restore", "monday", "--yes", "--keep-tokens")
    assert found_in(server.data, tiles)
    assert [version.number for version in owner.add(second, name="m").versions] == [2]
    assert_holds(server, owner, "m", photos, first, second)
    assert not found_in(server.data, tiles)


def test_a_backup_is_of_one_moment_though_the_files_change(backed_up, tmp_path, monkeypatch):
    owner, copy = backed_up.owner, backups._copy

    def rotate_first(*arguments):
        monkeypatch.setattr(backups, "_copy", copy)
        owner.rotate("m")
        return copy(*arguments)

    monkeypatch.setattr(backups, "_copy", rotate_first)
    settings = Settings(data=backed_up.server.data)
    rows = backups.back_up(Files(Database(settings), settings), tmp_path / "backup")
    assert [model["key_id"] for model in rows["models"]] == [owner.status("m").key_id]
    copied = {path.name for path in tmp_path.glob("backup/files/*")}
    assert copied == {path.name for path in backed_up.server.stored()}


def test_missing_files_give_one_error_that_names_the_cause(backed_up, tmp_path):
    shutil.copytree(backed_up.folder / "monday", damaged := tmp_path / "veilvit-data")
    restore, files = ("restore", damaged, "--data=elsewhere"), list(damaged.glob("files/*"))
    files[0].write_bytes(bytes(files[0].stat().st_size))
    assert "is damaged" in Party("server", tmp_path).error(*restore)
    assert not list(tmp_path.glob("elsewhere/files/*"))
    for file in files:
        file.unlink()
    assert f"lacks {len(files)} of the files" in Party("server", tmp_path).error(*restore)
    (stranger := damaged / "files" / f"{'0' * 32}.safetensors").touch()
    with (
        Server(tmp_path).start("--no-trainer") as server,
        server.http(backed_up.server.token) as http,
    ):
        for path in ("/v2/health/ready", "/v2/models/m/ready", "/v1/models/m/weights"):
            assert (http.get(path).status_code, http.get(path).json()["code"]) == (
                500,
                "missing_file",
            )
        with (
            Client(backed_up.invitation.model_copy(update={"server": server.url})) as client,
            pytest.raises(MissingFileError, match="storage lacks"),
        ):
            client.predict(backed_up.photo)
    assert stranger.exists()  # since this may be another server's storage
    for path in damaged.glob("veilvit.db*"):
        path.unlink()
    assert "database is new" in server.party.error("serve", "--port=0")
