"""Adding photos, publishing, rolling back, rotating keys, and carrying them elsewhere."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from holdings import assert_holds
from parties import TINY, Party, wait_for, write_photos
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.errors import InputError, KeyMismatchError, UnreachableError
from veilvit_shared.protocol.inference import encode_query


def test_a_new_version_drops_no_query_and_can_be_rolled_back(owner, server, photos, tmp_path):
    folder = write_photos(tmp_path / "photos", 4)
    archive = shutil.make_archive(
        tmp_path / "more", "zip", write_photos(tmp_path / "new", 2, seed=5)
    )
    owner.train(folder, name="grown", options=Options(backbone=TINY), epochs=1)
    done, seen = threading.Event(), []
    with (
        Client(owner.invite("grown")) as client,
        server.http() as http,
        ThreadPoolExecutor(1) as pool,
    ):
        tiles = client.encrypt(next(photos.rglob("*.jpg")))[None]
        first = client.logits(tiles)
        body, headers = encode_query(tiles, client.invitation.key_id)

        def ask_without_retrying():
            while not done.wait(0.05):
                reply = http.post("/v2/models/grown/infer", content=body, headers=headers)
                seen.append(reply.raise_for_status().content[-12:])

        asking = pool.submit(ask_without_retrying)
        try:
            model = owner.add(archive, name="grown")
            second = client.logits(tiles)
            wait_for(lambda: asking.done() or len(set(seen)) > 1)
            assert owner.rollback("grown").served_version == 1
        finally:
            done.set()
        asking.result()
        assert [(v.number, v.images) for v in model.versions] == [(1, 12), (2, 18)]
        assert not np.allclose(first, second)
        np.testing.assert_allclose(client.logits(tiles), first, atol=1e-4)
    with pytest.raises(InputError, match="no earlier version"):
        owner.rollback("grown")
    assert owner.rollback("grown", 2).served_version == 2

    Image.open(next(folder.rglob("*.jpg"))).save(next(folder.iterdir()) / "saved-again.png")
    assert owner.add(folder, name="grown").served_version == 2  # it held nothing new
    earlier = Image.open(next(folder.glob("azure-7/patient*")))
    late = write_photos(tmp_path / "late", 1, seed=6)
    earlier.crop((9, 0, 256, 240)).save(late / "azure-7" / "second-shot.jpg")
    shutil.rmtree(folder)
    assert sum(owner.add(late, name="grown", detach=True).images.values()) == 21
    owner.delete("grown")


@pytest.mark.parametrize("lost", ["stage_shard", "rotate"])
def test_rotation_keeps_the_answers_and_ends_the_old_key(owner, server, photos, monkeypatch, lost):
    fixed = {"scheme": "paper", "fixed_blocks": 49, "fixed_pixels": 192} if lost == "rotate" else {}
    owner.train(photos, name=lost, options=Options(backbone=TINY, **fixed), epochs=1)
    old, files, photo = owner.invite(lost), server.stored(), next(photos.rglob("*.jpg"))
    with Client(old) as client:
        before = client.logits(client.encrypt(photo)[None])
    request = getattr(Remote, lost)

    def reply_is_lost(*arguments):
        request(*arguments)
        raise UnreachableError("The cable came out.")

    with monkeypatch.context() as patch, pytest.raises(UnreachableError):
        patch.setattr(Remote, lost, reply_is_lost)
        owner.rotate(lost)
    assert owner.rotate(lost).key_id != old.key_id
    assert len(server.stored()) == len(files)  # the old key's files are gone
    with Client(old) as client, pytest.raises(KeyMismatchError, match="new keys"):
        client.predict(photo)
    with Client(owner.invite(lost)) as client:
        key = client.invitation.cipher.key
        assert (key.secret, key.values != old.cipher.key.values) == (old.cipher.key.secret, True)
        np.testing.assert_allclose(client.logits(client.encrypt(photo)[None]), before, atol=1e-3)
    assert_holds(server, owner, lost, photos / "train")


def test_keys_move_to_another_machine_under_a_passphrase(
    owner, server, invitation, photos, tmp_path
):
    home = owner.home.folder("served").parents[1]
    here = Party("owner", tmp_path, home=home, passphrase="caf\u00e9 on the moon")
    there = Party("owner", tmp_path, home="there", passphrase="cafe\u0301 on the moon")
    here.json("export-keys", "served", "--out=bundle")
    bundle = (tmp_path / "bundle").read_text()
    assert not any(s in bundle for s in (invitation.cipher.key.secret, "azure-7", "served"))
    thief = Party("owner", tmp_path, home="there", passphrase="a good guess")
    assert "passphrase is wrong" in thief.error("import-keys", "bundle")
    assert there.json("import-keys", "bundle") == {"name": "served"}
    with Owner(server.url, server.token, tmp_path / "there") as moved:
        assert moved.home.keys("served") == owner.home.keys("served")
        assert moved.evaluate("served", photos).accuracy == 1


def test_another_recipe_makes_another_version_and_is_remembered(owner, photos):
    options = Options(backbone=TINY, patch_size=32)
    owner.upload(photos, name="recipes", options=options, epochs=1, recipe="paper")
    first = owner.train(name="recipes")
    assert (first.job.recipe.momentum, first.job.recipe.batch_size) == (0.9, 64)
    second = owner.train(name="recipes", recipe="default", epochs=1)
    assert (second.job.recipe.momentum, second.served_version) == (None, 2)
    assert owner.train(name="recipes").served_version == 2
    owner.delete("recipes")


def test_picking_a_model_up_compares_only_the_flags_given(owner, server, photos, tmp_path):
    options = Options(backbone=TINY, scheme="paper", fixed_blocks=4, patch_size=32)
    owner.upload(photos, name="picked", options=options, epochs=1)
    home = owner.home.folder("picked").parents[1]
    cli = Party("owner", tmp_path, server=server.url, token=server.token, home=home)
    for flag in (f"--backbone={TINY}", "--fixed-blocks=4"):
        assert cli.json("train", "--name=picked", flag)["served_version"] == 1
    assert "other options (scheme paper)" in cli.error("train", "--name=picked", "--scheme=mosaic")
    # The first run's one epoch was meant for the default recipe.
    model = cli.json("train", "--name=picked", "--recipe=paper", "--detach")
    assert model["job"]["recipe"]["epochs"] == 50
    owner.delete("picked")
