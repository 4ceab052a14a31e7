"""ResNet-18 behind the training loop's interface, to try the watermark on a CNN."""

from collections.abc import Mapping

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from veilvit_owner.keystore.records import Normalisation
from veilvit_owner.workflow.pretrained import Backbone
from veilvit_shared.nn.network import TileNetwork, on_a_grid
from veilvit_shared.protocol.messages import NetworkSpec

RESNET = Backbone(
    "resnet18.a1_in1k",
    "timm/resnet18.a1_in1k",
    Normalisation(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)),
)


class Resnet(TileNetwork):
    """It reads plain tiles at half size. Its batch statistics stay the public ones."""

    def __init__(self, spec: NetworkSpec, weights: Mapping[str, Tensor]) -> None:
        super().__init__(spec)
        with torch.device("meta"):
            cnn = timm.create_model(RESNET.name, num_classes=0)
            self._parts = [name for name, _ in cnn.named_children()]
            for name in self._parts:
                self.add_module(name, cnn.get_submodule(name))
            self.head = nn.Linear(512, spec.classes)
        self.take(weights)
        self.eval()

    def embed(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        both = [RESNET.normalisation.mean, RESNET.normalisation.deviation]
        mean, deviation = torch.tensor(both, device=tiles.device)[..., None, None]
        return ((functional.avg_pool2d(on_a_grid(tiles), 2) + 1) / 2 - mean) / deviation

    def run(self, tokens: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        for name in self._parts[start:stop]:
            tokens = self.get_submodule(name)(tokens)
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        """Its own last parts have done that."""
        return tokens

    def layer_names(self) -> list[str]:
        return self._parts
