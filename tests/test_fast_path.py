"""The fast path must stay right, and the server must notice when it doesn't."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

from parties import NETWORK, TINY
from veilvit_owner.checkpoints import find_checkpoint, plain_weights
from veilvit_server import fast_path
from veilvit_server.fast_path import Runner, calibrate_and_choose
from veilvit_shared import quantising
from veilvit_shared.architectures import build_network
from veilvit_shared.closed_form import calibrating_scale, ridge
from veilvit_shared.examples import Examples
from veilvit_shared.hardware import Hardware, choose_hardware
from veilvit_shared.int8 import Int8Linear
from veilvit_shared.merging import merge
from veilvit_shared.messages import NetworkSpec, Serving
from veilvit_shared.network import scale
from veilvit_shared.photos import read_photo
from veilvit_shared.quantising import quantise, quantise_layer
from veilvit_shared.tiling import Tiling

SPEC = NetworkSpec(**NETWORK | {"tiles": 25, "pooling": "token"})
SMALL = Tiling(scheme="paper", image_size=80, tile=16, cell=16)
CPU = Hardware(torch.device("cpu"), bf16=False, int8=True)

pytestmark = pytest.mark.skipif(not choose_hardware().int8, reason="int8 needs an x86 processor")


@pytest.fixture(scope="module")
def examples():
    random, scenes = np.random.default_rng(0), (data.chelsea(), data.coffee())
    corners = enumerate(random.integers(0, 100, (100, 2)))
    crops = [read_photo(scenes[n % 2][y : y + 200, x : x + 200], 80) for n, (y, x) in corners]
    return Examples(SMALL.cut(np.stack(crops)).reshape(100, 25, 768), np.arange(100) % 2)


@pytest.fixture
def network(examples):
    network = build_network(SPEC, plain_weights(find_checkpoint(TINY), SPEC)).requires_grad_(False)
    features = network.pool(network.run(network.embed(scale(torch.tensor(examples.tiles[:40])))))
    fit = ridge(features, torch.tensor(examples.labels[:40]), 2)
    network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
    return network


@settings(max_examples=20)
@given(st.integers(0, 2**31), st.integers(1, 9), st.sampled_from([1e-3, 1, 1e3]))
def test_an_int8_layer_is_close_for_each_token_whatever_its_neighbours(seed, count, loudness):
    torch.manual_seed(seed)
    linear, tokens = torch.nn.Linear(192, 64), torch.randn(count + 1, 192)
    tokens[1:] *= loudness
    layer = Int8Linear(**quantise_layer(linear, torch.randn(20, 100, 192)))
    together, exact = layer(tokens), linear(tokens)
    assert ((together - exact).norm(dim=1) < 0.03 * exact.norm(dim=1)).all()
    torch.testing.assert_close(together[:1], layer(tokens[:1]))


def test_an_answer_does_not_depend_on_its_batch(network, examples):
    runner = Runner(
        network, quantise(network, examples), Serving(precision="int8", thinning={1: 12}), CPU
    )
    photo, glaring = examples.tiles[:1], np.full((3, 25, 768), 255, np.uint8)
    beside_photos = runner(np.concatenate([photo, examples.tiles[1:4]]))[0]
    np.testing.assert_array_equal(runner(np.concatenate([photo, glaring]))[0], beside_photos)
    np.testing.assert_allclose(runner(photo)[0], beside_photos, atol=0.01)


def test_thinning_that_keeps_every_tile_changes_nothing(network, examples):
    whole, kept, thin = (
        Runner(network, {}, Serving(thinning=thinning), CPU)(examples.tiles[:2])
        for thinning in ({}, {1: 25}, {1: 6})
    )
    np.testing.assert_allclose(kept, whole, atol=1e-4)
    assert abs(thin - whole).max() > 1e-3


def test_a_model_that_agrees_is_served_in_int8(network, examples):
    serving, int8 = calibrate_and_choose(network, examples, examples, CPU)
    assert len(int8) == 12 * 4 * 5
    assert (serving.precision, serving.agreement >= 0.99) == ("int8", True)


def test_a_short_cut_that_disagrees_is_passed_over(network, examples, monkeypatch):
    monkeypatch.setattr(
        fast_path, "_THINNINGS", (dict.fromkeys((0, 1 / 12, 2 / 12, 3 / 12, 4 / 12), 0.01),)
    )
    assert str(calibrate_and_choose(network, examples, examples, CPU)[0]) == "int8"
    monkeypatch.setattr(quantising, "_LARGEST_WEIGHT", 1)  # three levels are far too few
    assert calibrate_and_choose(network, examples, examples, CPU) == (Serving(), {})


@pytest.mark.parametrize("too_sure", [0.2, 1, 5])
def test_calibration_finds_the_true_confidence(too_sure):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    assert calibrating_scale(too_sure * logits, labels) == pytest.approx(1 / too_sure, rel=0.1)


def test_a_few_right_answers_do_not_make_a_model_certain():
    scores = torch.eye(3)
    factor = calibrating_scale(scores, torch.arange(3))
    assert 0.7 < (factor * scores).softmax(dim=1).max() < 0.95


@given(st.integers(0, 2**31), st.integers(2, 30), st.integers(0, 30))
def test_merging_loses_no_tile_and_spares_the_class_token(seed, tiles, count):
    torch.manual_seed(seed)
    tokens = torch.randn(2, 1 + tiles, 8)
    merged, sizes = merge(tokens, None, tokens, 1, count)
    assert merged.shape[1] == 1 + tiles - min(count, tiles // 2)
    assert torch.equal(merged[:, 0], tokens[:, 0])
    torch.testing.assert_close((merged * sizes).sum(dim=1), tokens.sum(dim=1))
