"""The small network that the learning attacks read tiles with, and its training loop."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from veilvit_owner.audit.symmetry import turned_positions
from veilvit_shared.cipher.tiling import Pixels

_TO_LUMA_AND_CHROMA = torch.tensor([[0.3, 0.59, 0.11], [1, -1, 0], [-0.5, -0.5, 1]])
_COARSE = 4


def describe(tiles: Pixels) -> Tensor:
    """(images, tiles, 3, side, side) to features under each turn: (images, tiles, 8, features)."""
    side = tiles.shape[-1]
    planes = _TO_LUMA_AND_CHROMA @ torch.tensor(tiles, dtype=torch.float32).flatten(3)
    colour = planes.mean(dim=3)
    detail = planes - colour[..., None]
    contrast = detail.square().mean(dim=3).sqrt() + 1
    shape = detail / contrast[..., :1, None]
    luma = _turned(shape[:, :, :1], side)

    def pooled(maps: Tensor, size: int) -> Tensor:
        small = functional.adaptive_avg_pool2d(maps.reshape(-1, 1, side, side), size)
        return _turned(small.view(*maps.shape[:3], -1), size)

    # Resizing and JPEG leave a faint lattice, whose phase betrays where a tile was cut.
    square = planes[:, :, 0].unflatten(2, (side, side))
    down, across = (_lattice(lines) for lines in (square, square.mT))
    lattices = []
    for number in range(8):
        pair = [down.flip(2) if number & 1 else down, across.flip(2) if number & 2 else across]
        lattices.append(torch.cat(pair[::-1] if number & 4 else pair, dim=2))
    steps = torch.stack([square.diff(dim=axis).abs().mean(dim=(2, 3)) for axis in (2, 3)], dim=2)
    roughness = (steps.sum(dim=2, keepdim=True) + 0.3).log() - 1
    own = torch.cat([(colour - torch.tensor([128, 0, 0])) / 32, contrast.log() - 2, roughness], 2)
    whole_image = torch.cat([own.mean(dim=1), own.std(dim=1)], dim=1)[:, None]
    unturned = torch.cat([own, whole_image.expand(-1, own.shape[1], -1) / 2], dim=2)
    return torch.cat(
        [
            luma / 3,
            pooled(detail[:, :, 1:] / contrast[..., 1:, None], _COARSE) / 2,
            pooled(detail / 32, _COARSE),
            _turned(detail / 64, side).unflatten(3, (3, side, side))[..., -1].flatten(3),
            torch.stack(lattices, dim=2),
            unturned[:, :, None].expand(-1, -1, 8, -1),
        ],
        dim=3,
    )


class TileModel(nn.Module):
    def __init__(self, features: int, outputs: int, width: int = 192) -> None:
        super().__init__()
        self.first = nn.Linear(features, width)
        self.gated = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(2))
        self.last = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(features)
        for layer in self.gated:
            value, gate = layer(hidden).chunk(2, dim=-1)
            hidden = hidden + value * functional.silu(gate)
        return self.last(hidden)


def fit(
    model: nn.Module, next_loss: Callable[[], Tensor], steps: int, report: Callable[[float], None]
) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 30, 1 - step / steps)
    )
    for step in range(1, steps + 1):
        next_loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        report(step / steps)
    model.requires_grad_(False)


def _turned(maps: Tensor, side: int) -> Tensor:
    """(images, tiles, channels, side²) to (images, tiles, 8, channels × side²)."""
    order = _turn_order(maps.shape[2], side)
    return maps.flatten(2).flatten(0, 1).index_select(1, order).view(*maps.shape[:2], 8, -1)


@functools.cache
def _turn_order(channels: int, side: int) -> Tensor:
    starts = side * side * torch.arange(channels)[:, None]
    return (torch.tensor(turned_positions(side))[:, None] + starts).flatten()


def _lattice(lines: Tensor) -> Tensor:
    """How sharply a tile bends at each of its lines, against its other lines."""
    bends = (lines.diff(n=3, dim=2).abs().mean(dim=3) + 0.1).log()
    return 2 * (bends - bends.mean(dim=2, keepdim=True))
