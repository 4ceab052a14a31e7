"""Shots of one scene are cut at the same places of it, or else refused."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file
from skimage import data

from parties import TINY, Party
from veilvit_client import Client, InputError, Invitation, PhotoError
from veilvit_owner import Options
from veilvit_owner.method.keys import make_keys
from veilvit_shared.photos import read_for, recent
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.photos.scenes import THUMBNAIL, fingerprint

CIPHER = make_keys(Options().tiling())[1]
INVITATION = Invitation(
    server="http://127.0.0.1:9",
    model="m",
    token="t",
    key_id="0" * 32,
    cipher=CIPHER,
    classes=["a", "b"],
    guard_bursts=True,
)
SCENE = Image.fromarray(data.astronaut())


def shot(across=0, down=0, tilt=0, side=264, scene=SCENE):
    left, top = (scene.width - side) // 2 + across, (scene.height - side) // 2 + down
    tilted = scene.rotate(tilt, Image.Resampling.BICUBIC)
    tilted.crop((left, top, left + side, top + side)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def distance(first, second):
    return np.median(abs(first.astype(int) - second).mean(axis=1))


def in_step(first, second):
    """Whether most tiles are in the same order and under one veil. Otherwise they are 80 apart."""
    return distance(first, second) < 20


@settings(max_examples=15)
@given(st.integers(-20, 20), st.integers(-20, 20), st.integers(-9, 9), st.integers(250, 290))
def test_a_later_shot_is_cut_where_the_first_was(tmp_path_factory, across, down, tilt, side):
    with Client(INVITATION, home=tmp_path_factory.mktemp("home")) as client:
        first, later = client.encrypt(shot()), client.encrypt(shot(across, down, tilt, side))
        assert in_step(first, later)
        assert np.array_equal(client.encrypt(shot(across, down, tilt, side)), later)
        assert np.array_equal(client.encrypt(shot()), first)


@pytest.mark.parametrize("moved", [(9, 7), (0, 20), (0, 0, -8), (0, 0, 0, 290), (5, 5, 3, 270)])
def test_lining_up_leaves_little_between_two_shots(tmp_path, moved):
    seed = CIPHER.seed(read_for(CIPHER.tiling, shot()))
    where_it_fell = CIPHER.encrypt(read_for(CIPHER.tiling, shot(*moved))[None], seed)[0]
    with Client(INVITATION, home=tmp_path) as client:
        first, later = client.encrypt(shot()), client.encrypt(shot(*moved))
    assert distance(first, later) < 8 < distance(first, where_it_fell) / 2


def test_the_answer_comes_from_the_new_pixels(tmp_path):
    darker = SCENE.point(lambda level: 0.9 * level)
    with Client(INVITATION, home=tmp_path) as client:
        first, later = client.encrypt(shot()), client.encrypt(shot(9, 7, scene=darker))
    assert later.mean() == pytest.approx(0.9 * first.mean(), rel=0.03)


def test_other_scenes_and_unguarded_invitations_are_sent_as_they_are(tmp_path):
    others = [shot(scene=Image.fromarray(load())) for load in (data.coffee, data.chelsea)]
    unguarded = INVITATION.model_copy(update={"guard_bursts": False})
    with Client(INVITATION, home=tmp_path) as client, Client(unguarded, home=tmp_path) as plain:
        for photo in (shot(), *others):
            assert np.array_equal(client.encrypt(photo), plain.encrypt(photo))
        assert not in_step(plain.encrypt(shot()), plain.encrypt(shot(9, 7)))


def test_a_shot_that_cannot_be_lined_up_is_refused_with_the_cause(tmp_path):
    moved = SCENE.copy()
    moved.paste(SCENE.crop((180, 180, 320, 320)), (192, 190))
    with Client(INVITATION, home=tmp_path) as client:
        client.encrypt(shot())
        for photo, cause in ((shot(90), "too far"), (shot(scene=moved), "against each other")):
            with pytest.raises(PhotoError, match=cause):
                client.encrypt(photo)


def test_the_memory_holds_across_runs_and_is_private(tmp_path):
    INVITATION.save(tmp_path / "invitation")
    client = Party("client", tmp_path, home="home")
    for name, photo in (("first", shot()), ("later", shot(9, -11))):
        (tmp_path / f"{name}.jpg").write_bytes(photo)
        client.json("encrypt", "--invite=invitation", f"{name}.jpg", f"--out={name}")
    assert in_step(*(load_file(tmp_path / name)["tiles"][0] for name in ("first", "later")))
    [memory] = tmp_path.glob("home/recent/*.db")
    assert (memory.stat().st_mode & 0o777, memory.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    image = read_for(CIPHER.tiling, shot())
    row = fingerprint(read_photo(image, THUMBNAIL)).grey[30].tobytes()
    assert not any(secret in memory.read_bytes() for secret in (row, CIPHER.seed(image)))
    memory.write_bytes(b"damaged" * 100)
    with (
        Client(INVITATION, home=tmp_path / "home") as broken,
        pytest.raises(InputError, match="Delete it"),
    ):
        broken.encrypt(shot())


def test_the_scene_that_was_used_longest_ago_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "KEPT_SCENES", 2)
    coffee, cat = (Image.fromarray(load()) for load in (data.coffee, data.chelsea))
    with Client(INVITATION, home=tmp_path) as client:
        first, drink = client.encrypt(shot()), client.encrypt(shot(scene=coffee))
        assert in_step(first, client.encrypt(shot(9, 7)))
        client.encrypt(shot(scene=cat))
        assert in_step(first, client.encrypt(shot(-9, 7)))
        assert not in_step(drink, client.encrypt(shot(9, 7, scene=coffee)))


def test_the_owner_chooses_whether_invitations_are_guarded(owner, invitation, photos, tmp_path):
    owner.upload(photos, name="bursts", options=Options(backbone=TINY, keep_near_duplicates=True))
    assert (invitation.guard_bursts, owner.invite("bursts").guard_bursts) == (True, False)
    owner.delete("bursts")
    invitation.save(tmp_path / "invitation")
    for name, photo in (("a.jpg", shot()), ("b.jpg", shot(90)), ("c.jpg", shot(9, 7))):
        (tmp_path / name).write_bytes(photo)
    result = Party("client", tmp_path).run("predict", "--invite=invitation", "--json", tmp_path)
    first, refused, later = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, "label" in first, "label" in later) == (1, True, True)
    assert "sent recently" in refused["error"]
