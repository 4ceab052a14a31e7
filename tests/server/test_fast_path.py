"""The fast path must stay right, and the server must notice when it doesn't."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data
from torch.nn.functional import cross_entropy

from parties import NETWORK, TINY
from veilvit_owner.workflow.pretrained import plain_weights
from veilvit_server.serving import runner
from veilvit_server.serving.fast_path import calibrate_and_choose, lead_for_some_tiles
from veilvit_server.serving.runner import Pass, Runner, leads, places_to_see
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import Hardware, choose_hardware
from veilvit_shared.nn.int8 import Int8Linear, quantise, quantise_layer
from veilvit_shared.nn.network import scale
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.protocol.messages import Glance, NetworkSpec, Serving
from veilvit_shared.training.closed_form import calibrating_scale, ridge
from veilvit_shared.training.examples import Examples

SPEC = NetworkSpec(**NETWORK | {"tiles": 25, "pooling": "token"})
SMALL = Tiling(scheme="paper", image_size=80, tile=16, cell=16)
CPU = Hardware(torch.device("cpu"), bf16=False, int8=True)
FP32 = replace(CPU, int8=False)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not choose_hardware().int8, reason="int8 needs an x86 processor"),
]


@pytest.fixture(scope="module")
def examples():
    random, scenes = np.random.default_rng(0), (data.chelsea(), data.coffee())
    corners = enumerate(random.integers(0, 100, (100, 2)))
    crops = [read_photo(scenes[n % 2][y : y + 200, x : x + 200], 80) for n, (y, x) in corners]
    return Examples(SMALL.cut(np.stack(crops)).reshape(100, 25, 768), np.arange(100) % 2)


@pytest.fixture
def network(examples):
    network = build_network(SPEC, plain_weights(TINY, SPEC)).requires_grad_(False)
    features = network.features(scale(torch.tensor(examples.tiles[:40])))
    fit = ridge(features, torch.tensor(examples.labels[:40]), 2)
    network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
    return network


@settings(max_examples=20)
@given(st.integers(0, 2**31), st.integers(1, 9), st.sampled_from([1e-3, 1, 1e3]), st.booleans())
def test_an_int8_layer_is_close_for_each_token_whatever_its_neighbours(
    seed, count, loudness, per_token
):
    torch.manual_seed(seed)
    linear, tokens = torch.nn.Linear(192, 64), torch.randn(count + 1, 192)
    tokens[1:] *= loudness
    layer = Int8Linear(*quantise_layer(linear, torch.randn(20, 100, 192), per_token))
    together, exact = layer(tokens), linear(tokens).detach()
    close = (together - exact).norm(dim=1) < 0.03 * exact.norm(dim=1)
    assert close.all() if per_token else close[0]  # a fixed scale is for tokens of one size
    torch.testing.assert_close(together[:1], layer(tokens[:1]))


@pytest.mark.parametrize("precision", ["int8", "int8+bf16"])
def test_an_answer_does_not_depend_on_its_batch(network, examples, precision):
    int8, hardware = quantise(network, examples.calibration_sample()), replace(CPU, bf16=True)
    lead = leads(Pass(network, {}, "fp32", CPU)(examples.tiles[:8], 12))
    glance = Glance(tiles=12, precision=precision, least_lead=np.median(lead), answered=0.5)
    runner = Runner(network, int8, Serving(precision=precision, glances=[glance]), hardware)
    photos, glaring = examples.tiles[:8], np.full((7, 25, 768), 255, np.uint8)
    whole = Pass(network, int8, precision, hardware)
    np.testing.assert_array_equal(whole(np.concatenate([photos[:1], glaring]))[0], whole(photos)[0])
    for photo, beside_photos in zip(photos[:, None], runner(photos), strict=True):
        beside_glare = runner(np.concatenate([photo, glaring]))[0]
        np.testing.assert_allclose([beside_glare, runner(photo)[0]], [beside_photos] * 2, atol=0.01)


def test_the_first_clear_glance_is_the_answer(network, examples):
    tiles, plain = examples.tiles[:15], Pass(network, {}, "fp32", CPU)
    whole = plain(tiles)
    expected, unclear, glances = whole.copy(), np.arange(15), []
    for seen in (6, 12):
        glanced = plain(tiles, seen)
        assert (abs(whole - glanced).max(axis=1) > 1e-3).all()
        unclear, clear = np.split(unclear[leads(glanced)[unclear].argsort()], [-5])
        expected[clear], least = glanced[clear], leads(glanced)[[unclear[-1], clear[0]]].mean()
        glances.append(Glance(tiles=seen, precision="fp32", least_lead=least, answered=0.5))
    serving = Serving(glances=glances)
    np.testing.assert_allclose(Runner(network, {}, serving, CPU)(tiles), expected, atol=1e-4)
    exact = Runner(network, {}, serving, replace(CPU, exact=True))
    np.testing.assert_allclose(exact(tiles), whole, atol=1e-4)


def test_a_tile_keeps_its_position_when_it_is_picked_out(examples):
    spec = SPEC.model_copy(update={"tiles": 196, "positions": "per_tile"})
    network = build_network(spec, plain_weights(TINY, spec))
    network.head.reset_parameters()
    tiles, backwards = examples.tiles[:8].reshape(1, 200, 768)[:, 4:], np.arange(195, -1, -1)
    picked = network.logits(tiles, FP32, backwards[None])
    np.testing.assert_allclose(picked, network.logits(tiles, FP32), atol=1e-3)


@given(st.integers(0, 2**31), st.integers(1, 30))
def test_a_glance_sees_the_same_tiles_under_any_key(seed, count):
    random = np.random.default_rng(seed)
    steps = np.arange(30)[:, None]
    tiles = (100 + steps % 3 + steps * np.tile([1, -1], 6)).astype(np.uint8)  # many sums tie
    blocks, values = random.permutation(30), random.permutation(12)
    [seen], [seen_with_key] = (
        places_to_see(t[None], count) for t in (tiles, tiles[blocks][:, values])
    )
    assert len(set(seen)) == count
    assert set(blocks[seen_with_key]) == set(seen)


def test_a_glance_must_lead_by_more_than_any_that_missed():
    glanced = np.float32([[lead, 0] for lead in range(1, 101)])
    wanted = np.zeros(100, np.intp)
    assert 0 < lead_for_some_tiles(glanced, wanted) < 60
    wanted[79] = 1
    assert lead_for_some_tiles(glanced, wanted) >= 80


def test_a_model_that_agrees_is_served_in_int8(network, examples):
    int8 = quantise(network, examples.calibration_sample())
    serving = calibrate_and_choose(network, int8, examples, examples, CPU, 0.5)
    assert (str(serving), serving.agreement >= 0.99) == ("int8 with a glance", True)
    assert (serving.glances[0].tiles, serving.glances[0].answered > 0.6) == (13, True)


def test_a_precision_that_disagrees_is_passed_over(network, examples):
    int8 = quantise(network, examples.calibration_sample())
    int8 = {name: t // 48 * 48 if t.dtype == torch.int8 else t for name, t in int8.items()}
    assert calibrate_and_choose(network, int8, examples, examples, CPU, 1) == Serving()


def test_a_glance_takes_a_precision_that_near_ties_rule_out(network, examples):
    """Three validation images lie on the border of the classes, on the side that int8 is not."""
    int8 = quantise(network, examples.calibration_sample())
    exact, rounded = (
        Pass(network, int8, precision, CPU)(examples.tiles) @ [1, -1]
        for precision in ("fp32", "int8")
    )
    border = abs(exact).argmin()
    network.head.bias[0] -= (exact[border] + rounded[border]) / 2
    images = [border] * 3 + list(range(100))
    validation = Examples(examples.tiles[images], examples.labels[images])
    serving = calibrate_and_choose(network, int8, examples, validation, CPU, 1)
    assert (str(serving), serving.glances[0].tiles) == ("fp32 with a glance in int8", 25)
    served = Runner(network, int8, serving, CPU)(validation.tiles)
    wanted = network.logits(validation.tiles, FP32)
    np.testing.assert_array_equal(served.argmax(axis=1), wanted.argmax(axis=1))


@pytest.mark.parametrize("size", [1, 13])
def test_answers_come_from_sets_unless_all_tiles_do_better(network, examples, size):
    serving = calibrate_and_choose(network, {}, examples, examples, FP32, 1, size)
    served = Runner(network, {}, serving, FP32)(examples.tiles)
    ways = [torch.tensor(network.logits(examples.tiles, FP32, None, s)) for s in (None, size)]
    labels = torch.tensor(examples.labels)
    losses = [cross_entropy(way * calibrating_scale(way, labels), labels) for way in ways]
    assert serving.set_size == (None, size)[np.argmin(losses)]
    np.testing.assert_allclose(served, ways[np.argmin(losses)], atol=1e-3)


def test_a_glance_that_tells_too_little_is_passed_over(network, examples, monkeypatch):
    monkeypatch.setattr(runner, "places_to_see", lambda tiles, _: np.zeros((len(tiles), 0), int))
    assert str(calibrate_and_choose(network, {}, examples, examples, FP32, 0.5)) == "fp32"


def test_a_class_that_validation_hardly_has_rules_out_a_glance(network, examples):
    fewer = np.flatnonzero(examples.labels == 0).repeat(2).tolist() + [1] * 9
    validation = Examples(examples.tiles[fewer], examples.labels[fewer])
    assert str(calibrate_and_choose(network, {}, examples, validation, FP32, 0.5)) == "fp32"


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
