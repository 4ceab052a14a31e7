"""A recipe's optimiser, with a running mean of the weights. Its state is tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from timm.scheduler import CosineLRScheduler
from torch import nn

from veilvit_shared.nn.network import TileNetwork, Weights
from veilvit_shared.protocol.messages import Recipe

_WARM_UP_SHARE = 0.1
_LEAST_WARM_UP = 10  # steps; Adam's first ones are large, however small the gradient


class Optimiser:
    def __init__(self, network: TileNetwork, recipe: Recipe, steps: int) -> None:
        self._steps, self._recipe = steps, recipe
        self._decay = 1 - 1 / max(recipe.averaging * steps, 1)
        self.trained: dict[str, nn.Parameter] = {}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        rates = _learning_rates(network, recipe)
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(rates[name] > 0)
            if rates[name] > 0:
                decays = recipe.momentum or (name.endswith("weight") and parameter.ndim > 1)
                decay = recipe.weight_decay if decays else 0
                groups.setdefault((rates[name], decay), []).append(parameter)
                self.trained[name] = parameter
        listed = [{"params": p, "lr": r, "weight_decay": d} for (r, d), p in groups.items()]
        self._peaks = [rate for rate, _ in groups]
        self._torch = (
            torch.optim.SGD(listed, momentum=recipe.momentum)
            if recipe.momentum
            else torch.optim.AdamW(listed, fused=True)
        )
        self._means: Weights = {}

    @torch.no_grad()
    def step(self, number: int) -> None:
        share = rate_share(self._recipe, number, self._steps)
        for group, peak in zip(self._torch.param_groups, self._peaks, strict=True):
            group["lr"] = share * peak
        if self._recipe.clip_gradients:
            nn.utils.clip_grad_norm_(self.trained.values(), 1.0, foreach=True)
        self._torch.step()
        self._torch.zero_grad()
        if self._decay:
            self._means = self._means or {n: p.detach().clone() for n, p in self.trained.items()}
            for name, mean in self._means.items():
                mean.lerp_(self.trained[name], 1 - self._decay)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block, the network has the mean weights."""
        self._swap_means()
        try:
            yield
        finally:
            self._swap_means()

    def state(self) -> Weights:
        state = {f"mean/{name}": mean for name, mean in self._means.items()}
        for name, parameter in self.trained.items():
            state[f"weight/{name}"] = parameter.detach()
            state |= {f"{key}/{name}": value for key, value in self._torch.state[parameter].items()}
        return state

    @torch.no_grad()
    def restore(self, state: Weights) -> None:
        keys = ["momentum_buffer"] if self._recipe.momentum else ["step", "exp_avg", "exp_avg_sq"]
        for name, parameter in self.trained.items():
            parameter.copy_(state[f"weight/{name}"])
            self._torch.state[parameter] = {
                key: state[f"{key}/{name}"].to(parameter.device) for key in keys
            }
            if self._decay:
                self._means[name] = state[f"mean/{name}"].to(parameter.device)

    def _swap_means(self) -> None:
        for name, mean in self._means.items():
            self._means[name], self.trained[name].data = self.trained[name].data, mean


def rate_share(recipe: Recipe, step: int, steps: int) -> float:
    """A step's learning rate, as a share of the peak."""
    if not (schedule := recipe.schedule):
        warm_up = (step + 1) / max(_WARM_UP_SHARE * steps, _LEAST_WARM_UP)
        return min(warm_up, (1 + math.cos(math.pi * step / steps)) / 2)
    unit = torch.optim.SGD([torch.zeros(1)], lr=1)
    CosineLRScheduler(
        unit,
        t_initial=recipe.epochs,
        lr_min=schedule.last,
        warmup_t=schedule.warm_up_epochs,
        warmup_lr_init=schedule.first,
    ).step(step * recipe.epochs // steps)
    return float(unit.param_groups[0]["lr"])


def _learning_rates(network: TileNetwork, recipe: Recipe) -> dict[str, float]:
    """What lies between two blocks goes with the one before it."""
    layers = {block: layer for layer, block in enumerate(network.layer_names(), 1)}
    rates: dict[str, float] = {}
    layer = 0
    for path, module in network.named_modules():
        layer = layers.get(path, layer)
        rate = recipe.learning_rate * recipe.layer_decay ** (len(layers) - layer)
        if module is network.head:
            rate = recipe.head_learning_rate
        elif recipe.frozen_blocks and layer <= recipe.frozen_blocks and path != "norm":
            rate = 0
        rates |= {name: rate for name, _ in module.named_parameters(path, recurse=False)}
    return rates
