"""The one fine-tuning loop."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from veilvit_shared.errors import TrainingError
from veilvit_shared.hardware import Hardware
from veilvit_shared.messages import EpochResult, Progress, Recipe
from veilvit_shared.network import TileNetwork, Weights, scale

_WARM_UP_SHARE = 0.1
_SCORING_BATCH = 16


class TileSource(Protocol):
    """An array of (images, tiles, values), or a file that is indexed like one."""

    def __getitem__(self, images: NDArray[np.intp], /) -> NDArray[np.uint8]: ...


class Examples(NamedTuple):
    tiles: TileSource
    labels: NDArray[np.int64]


def fine_tune(
    network: TileNetwork,
    train: Examples,
    validation: Examples,
    recipe: Recipe,
    hardware: Hardware,
    report: Callable[[Progress], None] = lambda progress: None,
) -> tuple[Weights, Progress]:
    """Train `network`, and return the weights of its best epoch. `report` may raise to stop it."""
    network.to(hardware.device)
    random = np.random.default_rng(recipe.seed)
    batches = math.ceil(len(train.labels) / recipe.batch_size)
    steps = recipe.epochs * batches
    optimiser = torch.optim.AdamW(_parameter_groups(network, recipe), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _rate(step, steps))
    decay = 1 - 1 / max(recipe.averaging * steps, 1)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(decay)) if decay else None
    candidate = cast(TileNetwork, average.module) if average else network
    history: list[EpochResult] = []
    best: Weights = {}
    started = time.monotonic()

    def progress() -> Progress:
        done = schedule.last_epoch / steps  # the scheduler's name for steps taken
        left = (time.monotonic() - started) * (1 - done) / done
        return Progress(fraction=done, seconds_left=left, history=history)

    for epoch in range(1, recipe.epochs + 1):
        network.train()
        total_loss = 0.0
        for images in np.array_split(random.permutation(len(train.labels)), batches):
            labels = torch.tensor(train.labels[images], device=hardware.device)
            tiles = _some_tiles(train.tiles[images], recipe.tile_keep, random, hardware.device)
            with hardware.autocast():
                logits = network(*tiles)
            loss = functional.cross_entropy(
                logits.float(), labels, label_smoothing=recipe.label_smoothing
            )
            total_loss += _finite(loss.item(), epoch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            if average:
                average.update_parameters(network)
            report(progress())
        validation_loss, accuracy = score(candidate, validation, hardware)
        result = EpochResult(
            epoch=epoch,
            train_loss=total_loss / batches,
            validation_loss=_finite(validation_loss, epoch),
            validation_accuracy=accuracy,
        )
        history.append(result)
        if progress().best == result:
            best = {name: t.to("cpu", copy=True) for name, t in candidate.state_dict().items()}
        report(progress())
    return best, progress()


def score(network: TileNetwork, examples: Examples, hardware: Hardware) -> tuple[float, float]:
    """Mean loss and accuracy, on whole images."""
    network.eval()
    count = len(examples.labels)
    loss = right = 0.0
    for images in np.array_split(np.arange(count), math.ceil(count / _SCORING_BATCH)):
        logits = torch.from_numpy(network.logits(examples.tiles[images], hardware))
        labels = torch.from_numpy(examples.labels[images])
        loss += functional.cross_entropy(logits, labels, reduction="sum").item()
        right += (logits.argmax(dim=1) == labels).sum().item()
    return loss / count, right / count


def _some_tiles(
    tiles: NDArray[np.uint8], share: float, random: np.random.Generator, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """A random share of each image's tiles, and their places. It is faster, and needs no key."""
    if share == 1:
        return scale(torch.tensor(tiles, device=device)), None
    places = random.random(tiles.shape[:2]).argsort(axis=1)[:, : math.ceil(share * tiles.shape[1])]
    kept = tiles[np.arange(len(tiles))[:, None], places]
    return scale(torch.tensor(kept, device=device)), torch.tensor(places, device=device)


def _parameter_groups(network: TileNetwork, recipe: Recipe) -> list[dict[str, Any]]:
    depth = len(network.blocks)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        part, _, rest = name.partition(".")
        if part == "head":
            rate = recipe.head_learning_rate
        else:
            layer = int(rest.partition(".")[0]) + 1 if part == "blocks" else 0
            above = 0 if part == "norm" else depth - layer
            rate = recipe.learning_rate * recipe.layer_decay**above
        decays = name.endswith("weight") and parameter.ndim > 1
        groups.setdefault((rate, recipe.weight_decay if decays else 0), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]


def _rate(step: int, steps: int) -> float:
    """A linear warm-up into a cosine."""
    return min((step + 1) / (_WARM_UP_SHARE * steps), (1 + math.cos(math.pi * step / steps)) / 2)


def _finite(loss: float, epoch: int) -> float:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss stopped being a finite number in epoch {epoch}.",
            "Try another backbone or a lower learning rate.",
        )
    return loss
