import timeit

import numpy as np
import pytest
import safetensors.torch
import torch
from timm.scheduler import CosineLRScheduler

from parties import NETWORK, TINY
from veilvit_owner.workflow.pretrained import plain_weights
from veilvit_owner.workflow.recipes import paper_recipe
from veilvit_shared.errors import TrainingError
from veilvit_shared.nn import hardware
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.network import scale
from veilvit_shared.protocol.messages import EpochResult, NetworkSpec, Recipe
from veilvit_shared.training.examples import Examples, class_by_class
from veilvit_shared.training.loop import Callback, FineTuning, StoppedError
from veilvit_shared.training.stopping import kept_epoch, last_epoch

SPEC = NetworkSpec(**NETWORK)
FP32 = hardware.choose_hardware("fp32")


def fresh_network():
    return build_network(SPEC, plain_weights(TINY, SPEC))


@pytest.fixture
def network():
    return fresh_network()


def loss_on(network, examples):
    logits = torch.tensor(network.logits(examples.tiles, FP32))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(examples.labels)).item()


class Recorder(Callback):
    def __init__(self, start=None, stop_after=None):
        self.reports, self.saved, self.start, self.stop_after = [], None, start, stop_after
        self.on_step = self.reports.append

    def should_stop(self):
        return len(self.reports) == self.stop_after

    def load_checkpoint(self):
        return self.start

    def wants_checkpoint(self):
        return True

    def save_checkpoint(self, checkpoint):
        self.saved = safetensors.torch.load(safetensors.torch.save(checkpoint))


def noise(count):
    """There is nothing to learn from it, so every step changes the weights."""
    random = np.random.default_rng(count)
    return Examples(random.integers(0, 256, (count, 4, 768), np.uint8), np.arange(count) % 2)


def dark_and_light(count):
    labels = np.arange(count) % 2
    tiles = np.random.default_rng(0).integers(0, 100, (count, 4, 768)) + 150 * labels[:, None, None]
    return Examples(tiles.astype(np.uint8), labels)


def test_an_epoch_that_is_clearly_worse_is_not_kept(network):
    class Spoiling(Recorder):
        def wants_checkpoint(self):
            if len(self.reports) == 4:
                network.head.weight.data *= -1
            return False

    examples, callback = dark_and_light(8), Spoiling()
    recipe = Recipe(epochs=3, batch_size=4, tile_keep=0.5)
    progress = FineTuning(network, examples, examples, recipe, FP32, callback).run()
    assert (progress.kept_epoch, progress.history[-1].validation_accuracy) == (2, 0)
    assert loss_on(network, examples) == pytest.approx(progress.best.validation_loss, rel=1e-3)
    fractions = [report.fraction for report in callback.reports]
    assert fractions == sorted(fractions)
    assert (fractions[-1], progress.seconds_left) == (1, 0)


def test_with_averaging_the_kept_weights_are_the_ones_that_were_scored(network):
    examples, callback = noise(8), Recorder()
    recipe = Recipe(epochs=1, batch_size=2, averaging=1)
    progress = FineTuning(network, examples, examples, recipe, FP32, callback).run()
    assert not torch.equal(callback.saved["weight/head.weight"], network.head.weight.cpu())
    assert loss_on(network, examples) == pytest.approx(progress.best.validation_loss, rel=1e-4)


@pytest.mark.parametrize("stop_after", [1, 3, 7])
def test_a_run_that_resumes_ends_with_the_same_weights(network, stop_after):
    job = (noise(10), noise(4), Recipe(epochs=3, batch_size=4, tile_keep=0.5, averaging=0.5), FP32)
    whole, resumed = FineTuning(network, *job).run(), fresh_network()
    with pytest.raises(StoppedError):
        FineTuning(fresh_network(), *job, first := Recorder(stop_after=stop_after)).run()
    assert FineTuning(resumed, *job, second := Recorder(first.saved)).run() == whole
    assert len(second.reports) == 9 - stop_after
    torch.testing.assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=1e-7)


def test_frozen_blocks_stay_as_they_are_and_validation_is_true(network):
    examples, before = noise(20), fresh_network().state_dict()
    recipe = Recipe(epochs=2, batch_size=20, tile_keep=0.5, frozen_blocks=11)
    progress = FineTuning(network, examples, examples, recipe, FP32).run()
    after = network.cpu().state_dict()
    trained = {name for name in before if name.startswith(("blocks.11.", "norm.", "head."))}
    assert {name for name in before if not torch.equal(before[name], after[name])} == trained
    network.to(FP32.device)
    assert loss_on(network, examples) == pytest.approx(progress.best.validation_loss, abs=0.005)


def test_a_tile_keeps_its_position_when_it_is_picked_out():
    spec = NetworkSpec(**NETWORK | {"tiles": 196, "positions": "per_tile"})
    network, tiles = build_network(spec, plain_weights(TINY, spec)), torch.rand(1, 196, 768)
    backwards = network.features(tiles.flip(1), torch.arange(196).flip(0)[None])
    torch.testing.assert_close(backwards, network.features(tiles), atol=1e-3, rtol=0)


def test_a_shared_position_row_makes_order_meaningless(network):
    torch.nn.init.normal_(network.head.weight)
    network.to(FP32.device)
    tiles = dark_and_light(2).tiles
    shuffled = network.logits(tiles[:, [2, 0, 3, 1]], FP32)
    np.testing.assert_allclose(shuffled, network.logits(tiles, FP32), atol=1e-3)


def test_arbitrary_positions_follow_the_order_of_arrival_and_not_the_place():
    spec = NetworkSpec(**NETWORK | {"positions": "arbitrary"})
    network, tiles = build_network(spec, plain_weights(TINY, spec)), torch.zeros(1, 3, 768)
    tokens = network.embed(tiles, torch.tensor([[3, 0, 2]]))
    assert torch.equal(tokens, network.embed(tiles))
    assert len(tokens[0, 1:].unique(dim=0)) == 3


def test_an_answer_from_sets_is_their_mean_and_is_what_validation_scores(network):
    examples, recipe = noise(8), Recipe(epochs=1, tile_keep=0.75, tile_loss=1, answer_in_sets=True)
    progress = FineTuning(network, examples, examples, recipe, FP32).run()
    sets = [network.logits(examples.tiles[:, places], FP32) for places in ([0, 1, 2], [3, 0, 1])]
    logits = network.logits(examples.tiles, FP32, set_size=3)
    np.testing.assert_allclose(logits, np.mean(sets, axis=0), atol=1e-4)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(examples.labels))
    assert loss.item() == pytest.approx(progress.best.validation_loss, rel=1e-3)


def test_the_tile_loss_teaches_each_tile_its_images_class():
    examples = noise(8)

    def right(tile_loss):
        recipe = Recipe(epochs=6, batch_size=4, head_start="zero", tile_loss=tile_loss)
        FineTuning(network := fresh_network(), examples, examples, recipe, FP32).run()
        tokens = network.run(network.embed(scale(torch.tensor(examples.tiles).to(FP32.device))))
        logits = network.head(network.pooled_tokens(tokens)).detach().cpu()
        return (logits[..., 1] - logits[..., 0]) * torch.tensor(2 * examples.labels - 1)[:, None]

    assert right(10).min() > right(0).min()


def test_bf16_learns_too(network):
    examples, bf16 = dark_and_light(6), hardware.choose_hardware("bf16")
    progress = FineTuning(network, examples, examples, Recipe(epochs=1), bf16).run()
    assert progress.best.validation_accuracy == 1


def test_a_loss_that_is_not_finite_stops_training(network):
    network.norm.bias.data.fill_(torch.nan)
    with pytest.raises(TrainingError, match="finite"):
        FineTuning(network, dark_and_light(2), dark_and_light(2), Recipe(epochs=1), FP32).run()


@pytest.mark.parametrize(("bf16_seconds", "chosen"), [(0.2, True), (0.95, False), (50, False)])
def test_a_processor_gets_bf16_only_where_it_is_clearly_faster(monkeypatch, bf16_seconds, chosen):
    seconds = {torch.float32: 1, torch.bfloat16: bf16_seconds}
    monkeypatch.setattr(timeit, "repeat", lambda work, **_: [seconds[work().dtype]])
    assert hardware.processor.__wrapped__().bf16 == chosen


def test_a_rare_class_is_among_the_first_images_that_the_head_is_fitted_on():
    labels = np.array([0] * 500 + [2] * 3 + [1])
    assert labels[class_by_class(labels)[:8]].tolist() == [0, 1, 2, 0, 2, 0, 2, 0]


def test_the_papers_recipe_takes_the_steps_of_a_plain_sgd_loop_even_if_resumed(network):
    examples, recipe = noise(4), paper_recipe(10)
    with pytest.raises(StoppedError):
        FineTuning(
            fresh_network(), examples, examples, recipe, FP32, part := Recorder(stop_after=4)
        ).run()
    FineTuning(
        fresh_network(), examples, examples, recipe, FP32, resumed := Recorder(part.saved)
    ).run()

    start = 0.02 * torch.randn(2, 192, generator=torch.Generator().manual_seed(0))
    network.head.weight.data.copy_(start)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    sgd = torch.optim.SGD(network.parameters(), lr=1e-4, momentum=0.9, weight_decay=5e-4)
    schedule = CosineLRScheduler(sgd, t_initial=10, lr_min=1e-4, warmup_t=2, warmup_lr_init=5e-5)
    for epoch in range(10):
        schedule.step(epoch)
        logits = network(scale(torch.tensor(examples.tiles)))
        torch.nn.functional.cross_entropy(logits, torch.tensor(examples.labels)).backward()
        sgd.step()
        sgd.zero_grad()
    for name, expected in network.state_dict().items():
        error = (resumed.saved[f"weight/{name}"] - expected).norm()
        assert error <= 0.01 * (expected - before[name]).norm() + 1e-6, name


def history_of(losses, accuracies=None):
    pairs = enumerate(zip(losses, accuracies or [1] * len(losses), strict=True), 1)
    return [
        EpochResult(epoch=n, train_loss=0, validation_loss=loss, validation_accuracy=accuracy)
        for n, (loss, accuracy) in pairs
    ]


def test_the_latest_epoch_is_kept_unless_an_earlier_one_leads_by_more_than_luck():
    history = history_of([1] * 3, [0.95, 0.93, 0.91])
    assert [kept_epoch(history, images) for images in (100, 300, 3000)] == [3, 2, 1]


def test_training_goes_on_for_one_epoch_after_validation_levels_off():
    def last(*losses):
        return last_epoch(Recipe(epochs=6, patience=1), history_of(losses))

    assert (last(), last(9, 8), last(9, 8, 7.9), last(9, 8, 7.9, 1), last(9, 8, 7, 6, 5)) == (
        3,
        4,
        4,
        4,
        6,
    )


def test_a_run_that_stops_by_itself_cools_down_on_all_tiles_and_resumes_alike(network):
    recipe = Recipe(epochs=20, patience=1, cool_down=True, batch_size=5, tile_keep=0.5)
    job, widths = (noise(10), noise(4), recipe, FP32), []
    network.blocks[0].norm1.register_forward_hook(
        lambda _, __, out: widths.append(out.shape[1]) if out.requires_grad else None
    )
    whole, resumed = FineTuning(network, *job).run(), fresh_network()
    steps = 2 * len(whole.history)
    assert (steps < 40, widths) == (True, [1 + 2] * (steps - 2) + [1 + 4] * 2)
    with pytest.raises(StoppedError):
        FineTuning(fresh_network(), *job, first := Recorder(stop_after=steps - 1)).run()
    assert FineTuning(resumed, *job, Recorder(first.saved)).run() == whole
    torch.testing.assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("head_start", ["zero", "fitted"])
def test_with_balanced_classes_the_larger_one_is_not_favoured(head_start):
    def belief_in_the_smaller(balance_classes):
        train, network = noise(40)._replace(labels=np.int64(np.arange(40) < 11)), fresh_network()
        rates = {"learning_rate": 1e-7, "head_learning_rate": 2e-3, "head_start": head_start}
        recipe = Recipe(epochs=4, batch_size=10, balance_classes=balance_classes, **rates)
        FineTuning(network, train, noise(4), recipe, FP32).run()
        return torch.tensor(network.logits(noise(50).tiles, FP32)).softmax(dim=1)[:, 1].mean()

    assert belief_in_the_smaller(False) < 0.38 < belief_in_the_smaller(True) < 0.62


def test_a_very_rare_class_does_not_win_the_photos_of_a_common_one(network):
    examples = dark_and_light(200)
    chosen = [*range(0, 200, 2), 1]
    train = Examples(examples.tiles[chosen], examples.labels[chosen])
    rates = {"learning_rate": 1e-7, "head_learning_rate": 5e-3, "frozen_blocks": 11}
    recipe = Recipe(epochs=8, batch_size=16, label_smoothing=0.1, balance_classes=True, **rates)
    progress = FineTuning(network, train, dark_and_light(20), recipe, FP32).run()
    assert progress.history[-1].validation_accuracy == 1
