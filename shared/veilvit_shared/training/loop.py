"""The one fine-tuning loop, for one process or a group of them.

Every random choice comes from the recipe's seed and the step's number. So a run that resumes
from a checkpoint, or that is spread over a group, takes the same steps as any other.
"""

import math
import time
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from veilvit_shared.errors import TrainingError
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.int8 import with_int8
from veilvit_shared.nn.network import TileNetwork, Weights
from veilvit_shared.protocol.messages import EpochResult, Progress, Recipe
from veilvit_shared.training.closed_form import calibrating_scale, ridge
from veilvit_shared.training.distributed import ProcessGroup
from veilvit_shared.training.examples import Examples, Indices, Tokens, class_by_class, pieces
from veilvit_shared.training.optimiser import Optimiser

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
        """The last one that was saved."""
        return None

    def wants_checkpoint(self) -> bool:
        return False

    def save_checkpoint(self, checkpoint: Weights) -> None:
        pass


def fine_tune(
    network: TileNetwork,
    train: Examples,
    validation: Examples,
    recipe: Recipe,
    hardware: Hardware,
    callback: Callback | None = None,
    group: ProcessGroup | None = None,
    int8: Weights | None = None,
) -> Progress:
    """Train `network`, and leave it with the weights of its best epoch.

    Frozen blocks run in `int8`, if their layers are given.
    """
    network.to(hardware.device)
    stem, frozen = with_int8(network, int8) if int8 else network, recipe.frozen_blocks
    learner = _Learner(network, Tokens(train, stem, frozen, hardware), frozen)
    held_out = Tokens(validation, stem, frozen, hardware)
    return _Run(
        learner, held_out, recipe, hardware, callback or Callback(), group or ProcessGroup()
    ).finish()


class _Learner(nn.Module):
    """From images' numbers to logits, as one module for DistributedDataParallel to wrap."""

    def __init__(self, network: TileNetwork, tokens: Tokens, frozen: int) -> None:
        super().__init__()
        self.network, self.tokens, self._frozen = network, tokens, frozen

    def forward(self, images: Indices, places: Indices | None, gains: Tensor) -> Tensor:
        return self.network.head(gains * self.features(self.tokens(images, places))).float()

    def features(self, tokens: Tensor) -> Tensor:
        return self.network.pool(self.network.run(tokens, start=self._frozen))


class _Run:
    def __init__(
        self,
        learner: _Learner,
        validation: Tokens,
        recipe: Recipe,
        hardware: Hardware,
        callback: Callback,
        group: ProcessGroup,
    ) -> None:
        self._learner, self._validation, self._recipe = learner, validation, recipe
        self._hardware, self._callback, self._group = hardware, callback, group
        self._labels = learner.tokens.labels
        self._batches = math.ceil(len(self._labels) / recipe.batch_size)
        self._steps = recipe.epochs * self._batches
        self._optimiser = Optimiser(learner.network, recipe, self._steps)
        # A larger batch is taken in pieces, so that no recipe can ask for unbounded memory.
        self._piece = 64 if hardware.device.type == "cuda" else 16
        self._step, self._epoch_loss = 0, 0.0
        self._history: list[EpochResult] = []
        self._best: Weights = {}

    def finish(self) -> Progress:
        if checkpoint := self._callback.load_checkpoint():
            self._restore(checkpoint)
        elif self._recipe.head_start == "fitted":
            self._fit_head()
        elif self._recipe.head_start == "random":
            head, seeded = self._learner.network.head.weight, torch.Generator()
            drawn = torch.randn(head.shape, generator=seeded.manual_seed(self._recipe.seed))
            head.data.copy_(0.02 * drawn)  # as timm starts one
        model = (
            DistributedDataParallel(self._learner) if self._group.world_size > 1 else self._learner
        )
        started, first_step = time.monotonic(), self._step
        for epoch in range(self._step // self._batches + 1, self._recipe.epochs + 1):
            order = np.random.default_rng([self._recipe.seed, 0, epoch]).permutation(
                len(self._labels)
            )
            for images in np.array_split(order, self._batches)[self._step % self._batches :]:
                self._learn(model, images, epoch)
                if self._step % self._batches == 0:
                    self._end_epoch(epoch)
                pace = (time.monotonic() - started) / (self._step - first_step)
                self._callback.on_step(self._progress(pace))
                if self._callback.wants_checkpoint():
                    self._callback.save_checkpoint(self._state())
        self._learner.network.load_state_dict(self._best, strict=False)
        return self._progress(0)

    @torch.no_grad()
    def _fit_head(self) -> None:
        """A head fitted in closed form saves an epoch."""
        network = self._learner.network
        count = np.clip(_HEAD_START_A_CLASS * network.spec.classes, *_HEAD_START_IMAGES)
        images = class_by_class(self._labels.cpu().numpy())[:count]  # so that rare ones are in it
        whole = len(images) == len(self._labels)
        random, features = np.random.default_rng([self._recipe.seed, 1]), []
        for piece in pieces(images, self._piece):
            # Where it only starts training off, it sees the images as training will.
            places = (
                None if whole or not self._recipe.frozen_blocks else self._places(piece, random)
            )
            with self._hardware.autocast():
                features.append(self._learner.features(self._learner.tokens(piece, places)))
        fit = ridge(torch.cat(features), self._labels[images], network.spec.classes)
        factor = calibrating_scale(fit.left_out, self._labels[images])
        head = {"weight": factor * fit.weight, "bias": factor * fit.bias}
        network.head.load_state_dict(head)
        # With very few photos, training can do harm. A head that saw only some would win by luck.
        if whole:
            loss = functional.cross_entropy(factor * fit.left_out, self._labels[images])
            self._epoch_loss = loss.item()
            self._end_epoch(0)

    def _learn(self, model: nn.Module, images: Indices, epoch: int) -> None:
        random = np.random.default_rng([self._recipe.seed, 2, self._step])
        places, gains = self._places(images, random), self._dropout(images, random)
        mine = np.arange(len(images))[self._group.rank :: self._group.world_size]
        # A process with no image must still take part, so it takes one that counts for nothing.
        weight = self._group.world_size / len(images) if len(mine) else 0
        parts = list(pieces(mine, self._piece)) or [np.zeros(1, np.intp)]
        total = torch.zeros((), device=self._hardware.device)
        for part in parts:
            unsynced = isinstance(model, DistributedDataParallel) and part is not parts[-1]
            with model.no_sync() if unsynced else nullcontext():  # type: ignore[operator]
                with self._hardware.autocast():
                    some = None if places is None else places[part]
                    logits = model(images[part], some, gains[part])
                loss = weight * functional.cross_entropy(
                    logits,
                    self._labels[images[part]],
                    label_smoothing=self._recipe.label_smoothing,
                    reduction="sum",
                )
                loss.backward()
            total += loss.detach() / self._group.world_size
        mean_loss, stop = self._group.all_reduce(total.item(), self._callback.should_stop())
        if stop:
            raise StoppedError
        self._epoch_loss += _finite(mean_loss, epoch) / self._batches
        self._optimiser.step(self._step)
        self._step += 1

    def _places(self, images: Indices, random: np.random.Generator) -> Indices | None:
        """A random share of each image's tiles. That is faster, and needs no key."""
        network, share = self._learner.network, self._recipe.tile_keep
        if share == 1:
            return None
        order = random.random((len(images), network.spec.tiles)).argsort(axis=1)
        return order[:, : network.tiles_kept(share)]

    def _dropout(self, images: Indices, random: np.random.Generator) -> Tensor:
        """A gain for each image's features."""
        share, width = self._recipe.dropout, self._learner.network.head.in_features
        kept = random.random((len(images), width)) >= share
        return torch.tensor(kept, device=self._hardware.device) / (1 - share)

    @torch.no_grad()
    def _end_epoch(self, epoch: int) -> None:
        labels, head = self._validation.labels, self._learner.network.head
        loss = right = 0.0
        with self._optimiser.averaged():
            mine = np.arange(len(labels))[self._group.rank :: self._group.world_size]
            for images in pieces(mine, self._hardware.query_batch):
                with self._hardware.autocast():
                    logits = head(self._learner.features(self._validation(images))).float()
                loss += functional.cross_entropy(logits, labels[images], reduction="sum").item()
                right += (logits.argmax(dim=1) == labels[images]).sum().item()
            loss, right = self._group.all_reduce(loss, right)
            result = EpochResult(
                epoch=epoch,
                train_loss=_finite(self._epoch_loss, epoch),
                validation_loss=_finite(loss / len(labels), epoch),
                validation_accuracy=right / len(labels),
            )
            self._history.append(result)
            self._epoch_loss = 0
            if self._progress(0).best == result:
                self._best = {n: p.to("cpu", copy=True) for n, p in self._optimiser.trained.items()}

    def _progress(self, seconds_a_step: float) -> Progress:
        return Progress(
            fraction=self._step / self._steps,
            seconds_left=seconds_a_step * (self._steps - self._step),
            history=self._history,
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
        if rows:
            self._best = {name: state[f"best/{name}"] for name in self._optimiser.trained}


def _finite(loss: float, epoch: int) -> float:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss stopped being a finite number in epoch {epoch}.",
            "Try another backbone or a lower learning rate.",
        )
    return loss
