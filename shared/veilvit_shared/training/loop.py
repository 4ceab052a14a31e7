"""The one fine-tuning loop, for one process or a group of them.

Every random choice comes from the recipe's seed and the step's number. So a run that resumes
from a checkpoint, or that is spread over processes, takes the same steps as any other.
"""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from veilvit_shared.errors import TrainingError
from veilvit_shared.nn.cuda_graphs import Graphed
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import TileNetwork, Weights, in_sets, scale, tiles_at
from veilvit_shared.protocol.messages import EpochResult, Progress, Recipe
from veilvit_shared.training.closed_form import balanced, calibrating_scale, ridge
from veilvit_shared.training.distributed import ProcessGroup
from veilvit_shared.training.examples import Examples, Indices, Tiles, class_by_class, pieces
from veilvit_shared.training.optimiser import Optimiser
from veilvit_shared.training.stopping import kept_epoch, last_epoch

_HEAD_START_IMAGES = (320, 2048)  # at least and at most
_HEAD_START_A_CLASS = 16


class StoppedError(Exception):
    """A `Callback` asked for it."""


class Callback:
    """What a run tells, and asks of, whoever started it."""

    def on_step(self, progress: Progress) -> None:
        pass

    def should_stop(self) -> bool:
        return False

    def load_checkpoint(self) -> Weights | None:
        return None

    def wants_checkpoint(self) -> bool:
        return False

    def save_checkpoint(self, checkpoint: Weights) -> None:
        pass


@dataclass
class FineTuning:
    """`run` trains the network, and leaves it with the weights of the epoch that is kept."""

    network: TileNetwork
    train: Examples
    validation: Examples
    recipe: Recipe
    hardware: Hardware
    callback: Callback = field(default_factory=Callback)
    group: ProcessGroup = field(default_factory=ProcessGroup)

    def __post_init__(self) -> None:
        self.network.to(self.hardware.device)
        self._labels = torch.tensor(self.train.labels, device=self.hardware.device)
        self._batches = math.ceil(len(self._labels) / self.recipe.batch_size)
        self._optimiser = Optimiser(self.network, self.recipe, self.recipe.epochs * self._batches)
        counts = torch.bincount(self._labels, minlength=self.network.spec.classes).clamp(min=1)
        self._classes = torch.arange(len(counts), device=self.hardware.device)
        # With these added to its logits, a network need not learn which classes are common.
        self._log_prior = (counts / counts.max()).log() * self.recipe.balance_classes
        # A larger batch is taken in pieces, so that no recipe can ask for unbounded memory.
        self._piece = 64 if self.hardware.is_gpu else 16
        self._step, self._epoch_loss = 0, 0.0
        self._history: list[EpochResult] = []
        self._last_epoch = last_epoch(self.recipe, self._history)
        self._best: Weights = {}

    def run(self) -> Progress:
        if checkpoint := self.callback.load_checkpoint():
            self._restore(checkpoint)
        elif self.recipe.head_start == "fitted":
            self._fit_head()
        elif self.recipe.head_start == "random":
            head, seeded = self.network.head.weight, torch.Generator().manual_seed(self.recipe.seed)
            head.data.copy_(0.02 * torch.randn(head.shape, generator=seeded))  # as timm starts one
        model: nn.Module = _Classifier(self.network)
        if self.group.world_size > 1:
            model = DistributedDataParallel(model)
        backward = self._backward_pass(model)
        started, first_step = time.monotonic(), self._step
        while (epoch := self._step // self._batches + 1) <= self._last_epoch:
            random = np.random.default_rng([self.recipe.seed, 0, epoch])
            batches = np.array_split(random.permutation(len(self._labels)), self._batches)
            for images in batches[self._step % self._batches :]:
                self._learn(model, backward, images, epoch)
                if self._step % self._batches == 0:
                    self._validate(self._optimiser.averaged, epoch)
                pace = (time.monotonic() - started) / (self._step - first_step)
                self.callback.on_step(self._progress(pace))
                if self.callback.wants_checkpoint():
                    self.callback.save_checkpoint(self._state())
        self.network.load_state_dict(self._best, strict=False)
        return self._progress(0)

    @property
    def _steps(self) -> int:
        return self._last_epoch * self._batches

    def _learn(
        self, model: nn.Module, backward: Callable[..., Tensor], images: Indices, epoch: int
    ) -> None:
        """One step of the optimiser."""
        random, group = np.random.default_rng([self.recipe.seed, 2, self._step]), self.group
        cooling = self.recipe.cool_down and epoch == self._last_epoch
        places = None if cooling else self._places(images, random)
        gains = self._dropout(images, random)
        mine = np.arange(len(images))[group.rank :: group.world_size]
        # A process with no image must still take part, so it takes one that counts for nothing.
        weight = group.world_size / len(images) if len(mine) else 0
        parts = list(pieces(mine, self._piece)) or [np.zeros(1, np.intp)]
        total = torch.zeros((), device=self.hardware.device)
        for part in parts:
            unsynced = isinstance(model, DistributedDataParallel) and part is not parts[-1]
            with model.no_sync() if unsynced else nullcontext():  # type: ignore[operator]
                some = [] if places is None else [places[part]]
                tiles = tiles_at(self.train.tiles[images[part]], *some)
                given = (weight, self.train.labels[images[part]], gains[part], tiles, *some)
                loss = backward(*map(torch.tensor, given))
            total += loss / group.world_size
        mean_loss, stop = group.all_reduce(total.item(), self.callback.should_stop())
        if stop:
            raise StoppedError
        self._epoch_loss += _finite(mean_loss, epoch) / self._batches
        self._optimiser.step(self._step, self._steps)
        self._step += 1

    def _backward_pass(self, model: nn.Module) -> Callable[..., Tensor]:
        """It adds to the gradients, and gives the loss."""
        device = self.hardware.device

        def backward(weight: Tensor, labels: Tensor, gains: Tensor, *tiles: Tensor) -> Tensor:
            with self.hardware.autocast():
                logits = model(gains, *tiles)
            loss = weight * self._loss(logits, labels)
            loss.backward()
            return loss.detach()

        if self.group.world_size > 1:  # a graph would leave out the exchange of gradients
            return lambda *given: backward(*(each.to(device) for each in given))
        return Graphed(backward, device)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For logits of (images, tokens, classes), summed over the images."""
        smoothing, logits = self.recipe.label_smoothing, logits + self._log_prior
        # Smoothed towards the prior: towards equal shares, a rare class would win every photo.
        wanted = (1 - smoothing) * (labels[:, None] == self._classes)
        wanted = wanted + smoothing * self._log_prior.softmax(dim=0)
        loss = functional.cross_entropy(logits.mean(dim=1), wanted)
        if self.recipe.tile_loss:  # so that a few telling tiles can't carry all the others
            each = wanted[..., None].expand_as(logits.mT)
            loss = loss + self.recipe.tile_loss * functional.cross_entropy(logits.mT, each)
        return loss * len(labels)

    @torch.no_grad()
    def _validate(self, network: TileNetwork, epoch: int) -> None:
        labels = torch.tensor(self.validation.labels, device=self.hardware.device)
        mine = np.arange(len(labels))[self.group.rank :: self.group.world_size]
        loss = right = 0.0
        for images in pieces(mine, self.hardware.batch):
            with self.hardware.autocast():
                features = self._features(network, self.validation.tiles[images])
                logits = network.head(features).float()
            loss += functional.cross_entropy(logits, labels[images], reduction="sum").item()
            right += (logits.argmax(dim=1) == labels[images]).sum().item()
        loss, right = self.group.all_reduce(loss, right)
        result = EpochResult(
            epoch=epoch,
            train_loss=_finite(self._epoch_loss, epoch),
            validation_loss=_finite(loss / len(labels), epoch),
            validation_accuracy=right / len(labels),
        )
        self._history.append(result)
        self._epoch_loss, self._last_epoch = 0, last_epoch(self.recipe, self._history)
        if self._progress(0).kept_epoch == epoch:
            trained = self._optimiser.trained
            self._best = {n: network.get_parameter(n).to("cpu", copy=True) for n in trained}

    @torch.no_grad()
    def _fit_head(self) -> None:
        """A head fitted in closed form saves an epoch."""
        network, classes = self.network, self.network.spec.classes
        count = np.clip(_HEAD_START_A_CLASS * classes, *_HEAD_START_IMAGES)
        images = class_by_class(self.train.labels)[:count]  # so that rare ones are in it
        random, features = np.random.default_rng([self.recipe.seed, 1]), []
        for piece in pieces(images, self._piece):
            quick = self.recipe.cool_down or self.recipe.answer_in_sets  # it sees as training will
            with self.hardware.autocast():
                places = self._places(piece, random) if quick else None
                features.append(self._features(network, self.train.tiles[piece], places))
        fit = ridge(torch.cat(features), self._labels[images], classes)
        if self.recipe.balance_classes:
            fit = balanced(fit, self._labels[images])
        factor = calibrating_scale(fit.left_out, self._labels[images])
        network.head.load_state_dict({"weight": factor * fit.weight, "bias": factor * fit.bias})

    def _features(self, network: TileNetwork, tiles: Tiles, some: Indices | None = None) -> Tensor:
        """(images, tiles, values) to (images, width), as for a query or from `some` places."""
        given = (
            [in_sets(tiles, network.set_size(self.recipe))]
            if some is None
            else [tiles_at(tiles, some), some]
        )
        sets, *places = (torch.tensor(each, device=self.hardware.device) for each in given)
        return network.features(scale(sets), *places).unflatten(0, (len(tiles), -1)).mean(dim=1)

    def _places(self, images: Indices, random: np.random.Generator) -> Indices | None:
        """A random share of each image's tiles. That is faster, and needs no key."""
        if self.recipe.tile_keep == 1:
            return None
        order = random.random((len(images), self.network.spec.tiles)).argsort(axis=1)
        return order[:, : self.network.tiles_kept(self.recipe.tile_keep)]

    def _dropout(self, images: Indices, random: np.random.Generator) -> NDArray[np.float32]:
        """A gain for each image's features."""
        kept = random.random((len(images), self.network.head.in_features)) >= self.recipe.dropout
        return kept.astype(np.float32) / (1 - self.recipe.dropout)

    def _progress(self, seconds_a_step: float) -> Progress:
        return Progress(
            fraction=self._step / self._steps,
            seconds_left=seconds_a_step * (self._steps - self._step),
            history=self._history,
            kept_epoch=kept_epoch(self._history, len(self.validation.labels)),
            validation_images=len(self.validation.labels),
        )

    def _state(self) -> Weights:
        history = [list(result.model_dump().values()) for result in self._history]
        return {
            **self._optimiser.state(),
            **{f"best/{name}": tensor for name, tensor in self._best.items()},
            "position": torch.tensor([self._step, self._epoch_loss], dtype=torch.float64),
            "history": torch.tensor(history, dtype=torch.float64),
        }

    def _restore(self, state: Weights) -> None:
        self._optimiser.restore(state)
        step, self._epoch_loss = state["position"].tolist()
        self._step = int(step)
        rows = state["history"].tolist()
        self._history = [
            EpochResult(**dict(zip(EpochResult.model_fields, r, strict=True))) for r in rows
        ]
        self._last_epoch = last_epoch(self.recipe, self._history)
        if rows:
            self._best = {name: state[f"best/{name}"] for name in self._optimiser.trained}


class _Classifier(nn.Module):
    """From tiles to each token's logits, as one module for DistributedDataParallel to wrap."""

    def __init__(self, network: TileNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, gains: Tensor, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        network = self.network
        tokens = network.pooled_tokens(network.run(network.embed(scale(tiles), places)))
        return network.head(gains[:, None] * tokens).float()


def _finite(loss: float, epoch: int) -> float:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss stopped being a finite number in epoch {epoch}.",
            "Try another backbone or a lower learning rate.",
        )
    return loss
