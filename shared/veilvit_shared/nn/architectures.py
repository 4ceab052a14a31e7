"""Building the network that a spec names, and checking a file of its weights."""

import functools
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from veilvit_shared.nn.network import TileNetwork
from veilvit_shared.nn.swin import Swin
from veilvit_shared.nn.vit import Vit
from veilvit_shared.protocol.backbones import SwinGeometry, VitGeometry
from veilvit_shared.protocol.messages import NetworkSpec

_NETWORKS = {VitGeometry: Vit, SwinGeometry: Swin}


def build_network(spec: NetworkSpec, weights: Mapping[str, Tensor] | None = None) -> TileNetwork:
    """It takes over `weights` without copying them. With none, there are only shapes."""
    network = _NETWORKS[type(spec.geometry)](spec)
    if weights is not None:
        network.take(weights)
    return network


@functools.lru_cache(maxsize=256)
def weights_bytes(spec: NetworkSpec) -> int:
    """The most that a file of this network's weights can take, with its header."""
    return sum(tensor.nbytes for tensor in build_network(spec).parameters()) + 2**20


def weights_problem(spec: NetworkSpec, path: Path) -> str | None:
    """Why a file is not this network's weights, if it is not. It reads one tensor at a time."""
    expected = build_network(spec).state_dict()
    try:
        with safe_open(path, framework="pt") as file:
            if odd := set(file.keys()) ^ set(expected):
                return f"tensor {min(odd)[:100]!r} is missing or unexpected"
            for name, like in expected.items():
                found = file.get_slice(name)
                if (found.get_dtype(), found.get_shape()) != ("F32", list(like.shape)):
                    return f"tensor {name!r} must be F32 of shape {list(like.shape)}"
                if not file.get_tensor(name).isfinite().all():
                    return f"tensor {name!r} has values that are not finite"
    except SafetensorError:
        return "it is not a safetensors file"
    return None
