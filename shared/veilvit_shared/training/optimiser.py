"""A recipe's optimiser, schedule and running mean of the weights. Their state is tensors."""

import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn

from veilvit_shared.nn.network import TileNetwork, Weights
from veilvit_shared.protocol.messages import EpochSchedule, Recipe

_WARM_UP_SHARE = 0.1
_LEAST_WARM_UP = 10  # steps; Adam's first ones are large, however small the gradient


class Optimiser:
    def __init__(self, network: TileNetwork, recipe: Recipe, steps: int) -> None:
        self._network, self._recipe, self._steps = network, recipe, steps
        _freeze(network, recipe.frozen_blocks)
        self.trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.trained.items():
            rate = recipe.head_learning_rate if name.startswith("head.") else recipe.learning_rate
            decays = recipe.momentum or (name.endswith("weight") and parameter.ndim > 1)
            groups.setdefault((rate, recipe.weight_decay if decays else 0), []).append(parameter)
        # The schedule runs from 0 to 1, and timm multiplies it by each group's `lr_scale`.
        listed = [{"params": p, "lr_scale": r, "weight_decay": d} for (r, d), p in groups.items()]
        self._torch = (
            torch.optim.SGD(listed, lr=1, momentum=recipe.momentum)
            if recipe.momentum
            else torch.optim.AdamW(listed, lr=1, fused=True)
        )
        schedule = recipe.schedule or EpochSchedule(last=0)
        self._scheduler = CosineLRScheduler(
            self._torch,
            t_initial=recipe.epochs if recipe.schedule else steps,
            lr_min=schedule.last,
            warmup_t=schedule.warm_up_epochs,
            warmup_lr_init=schedule.first,
        )
        span = recipe.averaging * steps
        self._mean = ModelEmaV3(network, 1 - 1 / span) if span > 1 else None
        self.averaged: TileNetwork = self._mean.module if self._mean else network

    @torch.no_grad()
    def step(self, number: int, planned: int) -> None:
        """With `patience`, the number of steps that are `planned` changes on the way."""
        if self._recipe.cool_down:
            an_epoch = self._steps // self._recipe.epochs
            warmed = (number + 1) / max(_WARM_UP_SHARE * an_epoch, _LEAST_WARM_UP)
            for group in self._torch.param_groups:
                group["lr"] = min(warmed, (planned - number) / an_epoch, 1) * group["lr_scale"]
        elif self._recipe.schedule:
            self._scheduler.step(number * self._recipe.epochs // self._steps)
        else:
            self._scheduler.step(number)
            # A cap, because timm's own warm-up would reach the peak even in a very short run.
            warmed = (number + 1) / max(_WARM_UP_SHARE * self._steps, _LEAST_WARM_UP)
            for group in self._torch.param_groups:
                group["lr"] = min(group["lr"], warmed * group["lr_scale"])
        if self._recipe.clip_gradients:
            nn.utils.clip_grad_norm_(self.trained.values(), 1.0, foreach=True)
        self._torch.step()
        self._torch.zero_grad(set_to_none=False)  # a CUDA graph adds to the same tensors
        if self._mean:
            self._mean.update(self._network, step=number + 1)

    def state(self) -> Weights:
        state = self._weights()
        for name, parameter in self.trained.items():
            state |= {f"{key}/{name}": value for key, value in self._torch.state[parameter].items()}
        return state

    def restore(self, state: Weights) -> None:
        for name, tensor in self._weights().items():
            tensor.copy_(state[name])
        keys = ["momentum_buffer"] if self._recipe.momentum else ["step", "exp_avg", "exp_avg_sq"]
        for name, parameter in self.trained.items():
            self._torch.state[parameter] = {
                key: state[f"{key}/{name}"].to(parameter.device) for key in keys
            }

    def _weights(self) -> Weights:
        networks = {"weight": self._network} | ({"mean": self.averaged} if self._mean else {})
        return {
            f"{kind}/{name}": network.get_parameter(name).detach()
            for kind, network in networks.items()
            for name in self.trained
        }


def _freeze(network: TileNetwork, frozen_layers: int) -> None:
    """With the embedding. What lies between two layers goes with the one before it."""
    numbers = {name: number for number, name in enumerate(network.layer_names(), 1)}
    layer = 0
    for path, module in network.named_modules():
        layer = numbers.get(path, layer)
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(not frozen_layers or layer > frozen_layers)
