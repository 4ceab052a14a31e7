import numpy as np
import pytest
import torch

from parties import NETWORK, TINY
from veilvit_owner.checkpoints import find_checkpoint, plain_weights
from veilvit_shared import hardware
from veilvit_shared.errors import TrainingError
from veilvit_shared.messages import NetworkSpec, Recipe
from veilvit_shared.network import TileNetwork
from veilvit_shared.training import Examples, fine_tune, score

SPEC = NetworkSpec(**NETWORK)
FP32 = hardware.choose_hardware("fp32")


@pytest.fixture
def network():
    return TileNetwork(SPEC, plain_weights(find_checkpoint(TINY), SPEC))


def dark_and_light(count):
    labels = np.arange(count) % 2
    tiles = np.random.default_rng(0).integers(0, 100, (count, 4, 768)) + 150 * labels[:, None, None]
    return Examples(tiles.astype(np.uint8), labels)


def test_the_best_epoch_is_kept_not_the_last(network):
    train = dark_and_light(8)
    contrary = Examples(train.tiles, 1 - train.labels)  # so each epoch is worse than the last
    recipe = Recipe(epochs=3, batch_size=4, tile_keep=0.5)
    reports = []
    best, progress = fine_tune(network, train, contrary, recipe, FP32, reports.append)
    assert progress.best.epoch == 1
    kept = score(TileNetwork(SPEC, best).to(FP32.device), contrary, FP32)[0]
    assert kept == pytest.approx(progress.best.validation_loss)
    assert kept < score(network, contrary, FP32)[0]
    assert score(network, train, FP32)[1] == 1
    fractions = [report.fraction for report in reports]
    assert fractions == sorted(fractions)
    assert (fractions[-1], progress.seconds_left) == (1, 0)


def test_with_averaging_the_kept_weights_are_the_ones_that_were_scored(network):
    examples = dark_and_light(8)
    recipe = Recipe(epochs=1, batch_size=2, averaging=1)
    best, progress = fine_tune(network, examples, examples, recipe, FP32)
    assert not torch.equal(best["head.weight"], network.head.weight.cpu())
    kept = score(TileNetwork(SPEC, best).to(FP32.device), examples, FP32)[0]
    assert kept == pytest.approx(progress.best.validation_loss)


def test_a_shared_position_row_makes_order_meaningless(network):
    torch.nn.init.normal_(network.head.weight)
    network.to(FP32.device)
    tiles = dark_and_light(2).tiles
    shuffled = network.logits(tiles[:, [2, 0, 3, 1]], FP32)
    np.testing.assert_allclose(shuffled, network.logits(tiles, FP32), atol=1e-3)


def test_bf16_learns_too(network):
    examples, bf16 = dark_and_light(2), hardware.choose_hardware("bf16")
    _, progress = fine_tune(network, examples, examples, Recipe(epochs=1), bf16)
    assert progress.best.validation_accuracy == 1


def test_a_loss_that_is_not_finite_stops_training(network):
    network.head.bias.data.fill_(torch.nan)
    with pytest.raises(TrainingError, match="finite"):
        fine_tune(network, dark_and_light(2), dark_and_light(2), Recipe(epochs=1), FP32)


@pytest.mark.parametrize(("bf16_seconds", "chosen"), [(0.2, True), (0.95, False), (50, False)])
def test_a_processor_gets_bf16_only_where_it_is_clearly_faster(monkeypatch, bf16_seconds, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    seconds = {torch.float32: 1, torch.bfloat16: bf16_seconds}
    monkeypatch.setattr(hardware, "_matmul_seconds", seconds.get)
    assert hardware.choose_hardware.__wrapped__().bf16 == chosen
