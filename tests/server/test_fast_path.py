"""The fast path must stay right, and the server must notice when it doesn't."""

import os
import subprocess
import sys
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from skimage import data
from torch.nn.functional import cross_entropy

from parties import NETWORK, TINY
from veilvit_owner.workflow.pretrained import plain_weights
from veilvit_server.serving import fast_path, int8
from veilvit_server.serving.compiled import Lane
from veilvit_server.serving.int8 import quantise
from veilvit_server.serving.runner import Runner
from veilvit_server.worker.calibration import calibrate
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import Hardware, processor
from veilvit_shared.nn.network import scale
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.protocol.messages import NetworkSpec, Serving
from veilvit_shared.training.closed_form import calibrating_scale, ridge
from veilvit_shared.training.examples import Examples

SPEC = NetworkSpec(**NETWORK | {"tiles": 25, "pooling": "token"})
SMALL = Tiling(scheme="paper", image_size=80, tile=16, cell=16)
CPU = Hardware(torch.device("cpu"), bf16=False, int8=True)
FP32 = replace(CPU, int8=False)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not processor().int8, reason="int8 needs an x86 processor"),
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


def runner_for(network, layers=None, hardware=CPU, lanes=("lone",), **serving):
    runner = Runner(
        network.spec, network.state_dict(), layers, Serving(**serving), hardware, lanes=lanes
    )
    return lambda *arguments: runner(*arguments)["logits"]


@pytest.mark.parametrize("set_size", [None, 7])
def test_the_compiled_graph_gives_torchs_answers(network, examples, set_size):
    runner, tiles = runner_for(network, lanes=get_args(Lane), set_size=set_size), examples.tiles[:5]
    for lane in get_args(Lane):
        np.testing.assert_allclose(
            runner(tiles, lane), network.logits(tiles, FP32, set_size), atol=1e-4
        )


@pytest.mark.parametrize(
    "per_token", ["fc2", ("proj", "fc2")]
)  # the second, as release 0.1.0 stored
def test_int8_is_close_to_fp32_whatever_the_batch(network, examples, per_token, monkeypatch):
    monkeypatch.setattr(int8, "_AFTER_THE_ACTIVATION", per_token)
    runner = runner_for(network, quantise(network, examples.tiles[:12]), precision="int8")
    photos, glaring = examples.tiles[20:40], np.full((3, 25, 768), 255, np.uint8)
    rounded, exact = runner(photos), network.logits(photos, FP32)
    assert 1e-4 < (rounded - exact).std() < 0.1 * exact.std()
    np.testing.assert_allclose(
        runner(np.concatenate([photos[:1], glaring]))[0], rounded[0], atol=1e-6
    )


def test_a_version_that_was_stored_with_glances_answers_from_the_whole_model(network, examples):
    glance = {"tiles": 12, "precision": "int8", "least_lead": 0, "answered": 1}
    runner = runner_for(network, quantise(network, examples.tiles[:2]), glances=[glance])
    tiles = examples.tiles[:4]
    np.testing.assert_allclose(runner(tiles), network.logits(tiles, FP32), atol=1e-4)


def test_a_model_that_agrees_is_served_in_int8(network, examples):
    serving, layers = fast_path.prepare(SPEC, network.state_dict(), None, examples, examples, CPU)
    assert (str(serving), serving.agreement >= 0.99, len(layers)) == ("int8", True, 45 * 7)


def test_a_precision_that_disagrees_is_passed_over(network, examples, monkeypatch):
    def coarsely(*arguments):
        layers = quantise(*arguments)
        return {n: t // 48 * 48 if t.dtype == torch.int8 else t for n, t in layers.items()}

    monkeypatch.setattr(fast_path, "quantise", coarsely)
    prepared = fast_path.prepare(SPEC, network.state_dict(), None, examples, examples, CPU)
    assert prepared == (Serving(), {})


def test_no_image_both_calibrates_and_checks(network, examples, monkeypatch):
    calibrating, checking, run = [], [], Runner.__call__

    def spy(runner, tiles):
        checking.extend(map(bytes, tiles))
        return run(runner, tiles)

    monkeypatch.setattr(
        fast_path, "quantise", lambda _, tiles: calibrating.extend(map(bytes, tiles)) or {}
    )
    monkeypatch.setattr(Runner, "__call__", spy)
    noise = np.random.default_rng(0).integers(0, 256, (30, 25, 768), np.uint8)
    train, validation = (
        Examples(noise[:25], np.arange(25) % 2),
        Examples(noise[25:], np.zeros(5, int)),
    )
    fast_path.prepare(SPEC, network.state_dict(), None, train, validation, CPU)
    assert (len(calibrating), len(set(checking)), set(calibrating) & set(checking)) == (
        12,
        18,
        set(),
    )


@pytest.mark.parametrize("size", [1, 13])
def test_answers_come_from_sets_unless_all_tiles_do_better(network, examples, size):
    ways = [torch.tensor(network.logits(examples.tiles, FP32, s)) for s in (None, size)]
    labels = torch.tensor(examples.labels)
    ways = [way * calibrating_scale(way, labels) for way in ways]
    best = np.argmin([cross_entropy(way, labels) for way in ways])
    chosen = calibrate(network, size, examples, examples, FP32).set_size
    assert chosen == (None, size)[best]
    np.testing.assert_allclose(network.logits(examples.tiles, FP32, chosen), ways[best], atol=1e-3)


WATCHED = """
import os, sys
calls = ("socket.connect", "socket.sendto", "socket.getaddrinfo")
def watch(event, arguments):
    if event in calls:
        print(event, flush=True)
        os._exit(1)  # before anything is sent
sys.addaudithook(watch)
import numpy as np, torch
from veilvit_server.serving.fast_path import prepare
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import processor
from veilvit_shared.protocol.messages import NetworkSpec
from veilvit_shared.training.examples import Examples
spec = NetworkSpec.model_validate_json(sys.argv[1])
weights = {n: 0.02 * torch.randn(t.shape) for n, t in build_network(spec).state_dict().items()}
examples = Examples(np.random.randint(0, 256, (4, 25, 768), np.uint8), np.arange(4) % 2)
prepare(spec, weights, None, examples, examples, processor())
print("served")
"""


def test_openvino_sends_nothing_and_leaves_nothing_in_the_home(tmp_path):
    """The telemetry package would hold back where it sees CI or an opt-out, so it sees neither."""
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-c", WATCHED, SPEC.model_dump_json()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.stdout, list(tmp_path.iterdir())) == ("served\n", []), result.stderr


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
