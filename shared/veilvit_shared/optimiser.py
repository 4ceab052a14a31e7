"""AdamW as a recipe asks for it, with a running mean of the weights. Its state is tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from veilvit_shared.messages import Recipe
from veilvit_shared.network import TileNetwork, Weights

_WARM_UP_SHARE = 0.1
_LEAST_WARM_UP = 10  # steps; Adam's first ones are large, however small the gradient


class Optimiser:
    def __init__(self, network: TileNetwork, recipe: Recipe, steps: int) -> None:
        self._steps = steps
        self._decay = 1 - 1 / max(recipe.averaging * steps, 1)
        self.trained: dict[str, nn.Parameter] = {}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in network.named_parameters():
            rate = _learning_rate(name, network.spec.depth, recipe)
            parameter.requires_grad_(rate > 0)
            if rate > 0:
                decay = recipe.weight_decay if name.endswith("weight") and parameter.ndim > 1 else 0
                groups.setdefault((rate, decay), []).append(parameter)
                self.trained[name] = parameter
        self._adam = torch.optim.AdamW(
            [{"params": p, "peak": r, "weight_decay": d} for (r, d), p in groups.items()],
            fused=True,
        )
        self._means: Weights = {}

    @torch.no_grad()
    def step(self, number: int) -> None:
        """The rate warms up in a line, and falls as a cosine."""
        warm_up = (number + 1) / max(_WARM_UP_SHARE * self._steps, _LEAST_WARM_UP)
        share = min(warm_up, (1 + math.cos(math.pi * number / self._steps)) / 2)
        for group in self._adam.param_groups:
            group["lr"] = share * group["peak"]
        nn.utils.clip_grad_norm_(self.trained.values(), 1.0, foreach=True)
        self._adam.step()
        self._adam.zero_grad()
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
            state |= {f"{key}/{name}": value for key, value in self._adam.state[parameter].items()}
        return state

    @torch.no_grad()
    def restore(self, state: Weights) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(state[f"weight/{name}"])
            self._adam.state[parameter] = {
                key: state[f"{key}/{name}"].to(parameter.device)
                for key in ("step", "exp_avg", "exp_avg_sq")
            }
            if self._decay:
                self._means[name] = state[f"mean/{name}"].to(parameter.device)

    def _swap_means(self) -> None:
        for name, mean in self._means.items():
            self._means[name], self.trained[name].data = self.trained[name].data, mean


def _learning_rate(name: str, depth: int, recipe: Recipe) -> float:
    part, _, rest = name.partition(".")
    if part == "head":
        return recipe.head_learning_rate
    if part == "norm":
        return recipe.learning_rate
    layer = int(rest.partition(".")[0]) + 1 if part == "blocks" else 0
    if recipe.frozen_blocks and layer <= recipe.frozen_blocks:
        return 0
    return recipe.learning_rate * recipe.layer_decay ** (depth - layer)
