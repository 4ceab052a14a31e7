"""Swin, and patch sizes other than the backbone's own."""

import json

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from safetensors import safe_open
from safetensors.torch import load_file
from skimage import data

from parties import TINY, write_photos
from veilvit_client import Client
from veilvit_owner import Options, load_exported
from veilvit_owner.data.photo_files import photos_under
from veilvit_owner.method.keys import make_keys
from veilvit_owner.method.model_cipher import encrypt_model
from veilvit_owner.workflow.pretrained import (
    find_backbone,
    network_spec,
    plain_weights,
    public_weights,
)
from veilvit_server.serving.int8 import quantise
from veilvit_server.serving.runner import Runner
from veilvit_shared.errors import InputError
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware, processor
from veilvit_shared.nn.network import in_sets
from veilvit_shared.photos.reading import read_for
from veilvit_shared.protocol.messages import NetworkSpec, Serving

SWIN = "swin_tiny_patch4_window7_224"
FP32 = choose_hardware("fp32")


def timm_logits(model, backbone, pictures):
    mean, deviation = torch.tensor(list(dict(find_backbone(backbone).normalisation).values()))
    with torch.no_grad():
        return model.eval()(((torch.tensor(pictures) / 255 - mean) / deviation).permute(0, 3, 1, 2))


@pytest.mark.slow
def test_the_pixel_key_folds_exactly_into_plain_timms_swin():
    tiling = Options(scheme="paper", backbone=SWIN).tiling()
    model_key, cipher = make_keys(tiling)
    assert (tiling.tile, len(cipher.key.values)) == (16, 48)
    spec, swin = network_spec(SWIN, tiling, 5), timm.create_model(SWIN, num_classes=5)
    swin.load_state_dict(public_weights(find_backbone(SWIN)), strict=False)
    head = {f"head.{name}": tensor for name, tensor in swin.head.fc.state_dict().items()}
    weights = encrypt_model(plain_weights(SWIN, spec) | head, model_key)
    network = build_network(spec, weights)
    images = np.stack([read_for(tiling, load()) for load in (data.chelsea, data.coffee)])
    sent, (unkeyed, choices) = cipher.encrypt(images), cipher.unkeyed_tiles(images)
    found = torch.tensor(network.logits(sent, FP32))
    expected = timm_logits(swin, SWIN, tiling.paste(unkeyed))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (choices.places != np.arange(196)).all()
    if processor().int8:
        layers, serving = quantise(network, sent), Serving(precision="int8")
        fast = Runner(network.spec, network.state_dict(), layers, serving, processor())
        error = (torch.tensor(fast(sent)["logits"]) - found).abs().max()
        assert 0 < error < 0.2 * (found[0] - found[1]).abs().max()


def test_a_step_with_few_tiles_fills_the_last_window_as_a_query_does():
    network = build_network(network_spec(SWIN, Options(backbone=SWIN).tiling(), 2)).to("meta")
    for tiles in (network.tiles_kept(0.25), 144):
        tokens = network.run(network.embed(torch.empty(1, tiles, 768, device="meta")))
        assert tokens.shape == (1, 6, 6, 768)


@given(st.sampled_from([SWIN, TINY]), st.sampled_from(["paper", "mosaic"]), st.integers(2, 16))
def test_the_key_stays_inside_each_patch_at_any_size(backbone, scheme, size):
    tiling = Options(scheme=scheme, backbone=backbone, patch_size=size).tiling()
    cipher, side = make_keys(tiling)[1], tiling.image_size
    image = np.random.default_rng(size).integers(0, 256, (1, side, side, 3), np.uint8)
    before, after = (
        torch.nn.functional.pixel_unshuffle(torch.tensor(tiling.paste(t)).permute(0, 3, 1, 2), size)
        for t in (cipher.unkeyed_tiles(image)[0], cipher.encrypt(image))
    )
    assert torch.equal(after, before[:, cipher.key.values])
    assert network_spec(backbone, tiling, 2).values == tiling.values


@pytest.mark.parametrize(("backbone", "scheme", "size"), [(SWIN, "paper", 9), (TINY, "mosaic", 30)])
def test_from_photos_to_plain_timm_with_a_size_that_does_not_divide(
    owner, tmp_path, backbone, scheme, size
):
    photos, name = write_photos(tmp_path / "photos", 3), f"{scheme}-{size}"
    options = Options(scheme=scheme, backbone=backbone, patch_size=size)
    owner.train(photos, name=name, options=options, epochs=1)
    photo, served = next(photos_under(photos)), []
    for _ in range(2):
        with Client(owner.invite(name)) as client:
            served.append(client.logits(client.encrypt(photo)[None]))
        if len(served) == 1:
            owner.rotate(name)
    np.testing.assert_allclose(*served, atol=1e-3)
    owner.download(name, out := tmp_path / "model.safetensors", decrypt=True)
    with safe_open(out, "pt") as file:
        model = timm.create_model(**json.loads(file.metadata()["timm"]))
        set_size = json.loads(file.metadata()["set_size"])
    model.load_state_dict(load_file(out))
    keys = owner.home.keys(name)
    tiling = keys.cipher.tiling
    unkeyed = keys.cipher.unkeyed_tiles(read_for(tiling, photo)[None])[0]
    images = tiling.paste(unkeyed)
    if set_size:  # the server chose to answer from sets, so timm reads each as a row of tiles
        first_rows = model.pos_embed.data[:, : 1 + set_size]
        model.set_input_size((tiling.tile, tiling.tile * set_size))
        model.pos_embed.data = first_rows
        sets = in_sets(unkeyed.reshape(1, tiling.tiles, -1), set_size)
        sets = sets.reshape(len(sets), set_size, *unkeyed.shape[2:])
        images = np.stack([np.dstack(list(each)).transpose(1, 2, 0) for each in sets])
    local = timm_logits(model, backbone, images).mean(axis=0, keepdims=True)
    np.testing.assert_allclose(local, served[1][:, np.argsort(keys.classes)], atol=1e-3)
    if backbone == SWIN:
        with pytest.raises(InputError, match="needs its own model's invitation"):
            load_exported(out)
    with Client(owner.invite(name, tmp_path / "invitation")) as client:
        answer, expected = (
            load_exported(out, tmp_path / "invitation").predict(photo),
            client.predict(photo),
        )
    assert (answer.label, answer.confidence) == (
        expected.label,
        pytest.approx(expected.confidence, abs=1e-3),
    )
    with pytest.raises(InputError, match=f"patch_size {size}"):
        owner.train(name=name, options=Options(scheme=scheme, backbone=backbone))
    owner.delete(name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backbone": SWIN, "scheme": "paper", "fixed_blocks": 49}, "no position rows"),
        ({"backbone": SWIN, "fixed_pixels": 49}, "Choose 0 to 48"),
        ({"backbone": SWIN, "patch_size": 17}, "Choose 2 to 16"),
        ({"patch_size": 1}, "Choose 2 to 32"),
    ],
)
def test_impossible_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Options(**options)


@pytest.mark.parametrize("change", [{"tiles": 10}, {"pooling": "token"}, {"patch": 0}])
def test_the_server_builds_no_swin_that_can_not_run(change):
    good = network_spec(SWIN, Options(backbone=SWIN).tiling(), 2).model_dump()
    with pytest.raises(ValidationError):
        NetworkSpec(**good | change)
