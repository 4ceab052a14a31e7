"""For one kind of model: an owner's, the ways to steal it, and models that are innocent."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Literal, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from veilvit_owner.experiments import disguises
from veilvit_owner.experiments.inputs import Photos, conventional, seeded_keys
from veilvit_owner.experiments.runs import Runs, Trained
from veilvit_owner.keystore.records import Normalisation
from veilvit_owner.method.model_cipher import decrypt_model, encrypt_model
from veilvit_owner.options import Options
from veilvit_owner.watermark.mark import Mark
from veilvit_owner.workflow.export import for_timm
from veilvit_owner.workflow.pretrained import Backbone, find_backbone, public_weights
from veilvit_owner.workflow.recipes import choose_recipe
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.network import TileNetwork, Weights, on_a_grid
from veilvit_shared.protocol.messages import NetworkSpec, Recipe

RESNET = Backbone(
    "resnet18.a1_in1k",
    "timm/resnet18.a1_in1k",
    Normalisation(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)),
)
Group = Literal["stolen", "innocent", "removal"]

_RESNET_RATE = 1e-3  # it hardly learns at a transformer's


class Resnet(TileNetwork):
    """ResNet-18 on plain tiles at half size. Its batch statistics stay the public ones."""

    def __init__(self, spec: NetworkSpec, weights: Mapping[str, Tensor]) -> None:
        super().__init__(spec)
        with torch.device("meta"):
            cnn = timm.create_model(RESNET.name, num_classes=0)
            self._parts = [name for name, _ in cnn.named_children()]
            for name in self._parts:
                self.add_module(name, cnn.get_submodule(name))
            self.head = nn.Linear(512, spec.classes)
        self.take(weights)
        both = torch.tensor([RESNET.normalisation.mean, RESNET.normalisation.deviation])
        self.normalisation = nn.Buffer(both[..., None, None], persistent=False)
        self.eval()

    def embed(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        mean, deviation = self.normalisation
        return ((functional.avg_pool2d(on_a_grid(tiles), 2) + 1) / 2 - mean) / deviation

    def run(self, tokens: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        for name in self._parts[start:stop]:
            tokens = self.get_submodule(name)(tokens)
        return tokens

    def pooled_tokens(self, tokens: Tensor) -> Tensor:
        """Its own last parts have pooled them already."""
        return tokens[:, None]

    def layer_names(self) -> list[str]:
        return self._parts


class Suspect(NamedTuple):
    group: Group
    kind: str
    weights: Callable[[], Weights]
    runs: bool = True  # on the owner's encrypted photos


@dataclass
class Subject:
    """`shares` are disjoint photos of the owner's classes: the owner's, a thief's and others'."""

    runs: Runs
    options: Options
    shares: list[Photos]
    other_data: list[Photos]
    epochs: int | None

    build: ClassVar[Callable[..., TileNetwork]] = staticmethod(build_network)
    high_rate: ClassVar[float] = 5e-4

    @property
    def title(self) -> str:
        return f"{self.options.backbone}, {self.options.scheme}"

    @cached_property
    def public(self) -> Weights:
        return public_weights(find_backbone(self.options.backbone))

    @cached_property
    def owner(self) -> Trained:
        return self._train("the owner's", self.shares[0])

    @cached_property
    def mark(self) -> Mark:
        return Mark.make(_weights(self.owner), self.public, seed=0)

    def fine_tunes(self) -> Iterator[Suspect]:
        sets = {
            "other photos of the same classes": self.shares[2:],
            "other data": self.other_data,
        }
        for what, each in sets.items():
            for number, photos in enumerate(each, 1):
                weights = partial(self._trained_weights, f"{what}, {number}", photos)
                yield Suspect("innocent", f"Fine-tuned on {what}", weights)

    def suspects(self) -> Iterator[Suspect]:
        own, (photos, new_photos, *_) = _weights(self.owner), self.shares
        further = partial(self._trained_weights, "further", new_photos, self.owner)
        stolen: dict[str, Callable[[], Weights]] = {
            "The owner's model": own.copy,
            "Fine-tuned further on new photos": further,
            "Pruned by 30%": partial(disguises.pruned, own, 0.3),
            "Pruned by 50%": partial(disguises.pruned, own, 0.5),
            "In int8": partial(disguises.in_int8, own),
            "In bf16": partial(disguises.in_bf16, own),
            "Units and heads reordered": partial(disguises.reordered, self.owner.network),
        }
        yield from (Suspect("stolen", kind, weights) for kind, weights in stolen.items())
        yield Suspect("stolen", "With a new head", partial(disguises.with_new_head, own, 7), False)
        yield from self._under_other_keys(own)
        layers = {name: self.public[name] for name in self.public if "_embed" not in name}
        yield Suspect("innocent", "The public base", lambda: own | layers)
        yield Suspect("innocent", "Random weights", partial(disguises.randomised, own))
        yield from self.fine_tunes()

        marked = list(self.mark.probes)
        shrunk = partial(disguises.shrunk, own, self.public)
        reset = shrunk(marked, 0)
        network = self.build(self.owner.keys.network, reset)
        start = self.owner._replace(name=f"{self.owner.name} reset", network=network)
        removals: dict[str, Callable[[], Weights]] = {
            "Weights under 0.1 set to zero": partial(disguises.pruned_below, own, 0.1),
            "Pruned by 90%": partial(disguises.pruned, own, 0.9),
            "Noise of 3% added": partial(disguises.noisy, own, 0.03),
            "Noise of 10% added": partial(disguises.noisy, own, 0.1),
            "Noise of 20% added": partial(disguises.noisy, own, 0.2),
            "Fine-tuned further at a high rate": partial(further, learning_rate=self.high_rate),
            "The last half of the layers reset": partial(shrunk, marked[len(marked) // 2 :], 0),
            "All but the last four layers reset": partial(shrunk, marked[:-4], 0),
            "All layers reset to the public ones": reset.copy,
            "The change shrunk to a half": partial(shrunk, marked, 0.5),
            "The change shrunk to an eighth": partial(shrunk, marked, 0.125),
            "The change cut to rank 8": partial(disguises.of_low_rank, own, self.public, marked, 8),
            "Reset, then trained on the stolen upload": partial(
                self._trained_weights, "after a reset", photos, start, seed=2
            ),
        }
        yield from (Suspect("removal", kind, weights) for kind, weights in removals.items())

    def _under_other_keys(self, own: Weights) -> Iterator[Suspect]:
        keys, other = self.owner.keys, seeded_keys(self.options, self.shares[0], 1).cipher.key
        plain = decrypt_model(own, keys.cipher.key)
        yield Suspect("stolen", "Decrypted", lambda: for_timm(own, keys)[0], False)
        yield Suspect("stolen", "Under another key", partial(encrypt_model, plain, other), False)

    def _trained_weights(
        self, title: str, photos: Photos, start: Trained | None = None, **change: object
    ) -> Weights:
        return _weights(self._train(title, photos, start, **change))

    def _train(
        self, title: str, photos: Photos, start: Trained | None = None, **change: object
    ) -> Trained:
        """All share the owner's keys, which can only make the innocent look more like the owner."""
        keys = seeded_keys(self.options, photos._replace(side=self.shares[0].side))
        recipe = choose_recipe("default", keys, len(photos.train), self.epochs)
        recipe = recipe.model_copy(update=change)
        return self.runs.train(f"{self.title}: {title}", keys, recipe, photos, start=start)


class ResnetSubject(Subject):
    """It reads plain tiles, so its `options` only say how they are cut."""

    build, high_rate, title = Resnet, 5 * _RESNET_RATE, "resnet18, plain"

    @cached_property
    def public(self) -> Weights:
        return public_weights(RESNET)

    def _under_other_keys(self, own: Weights) -> Iterator[Suspect]:
        return iter(())

    def _train(
        self, title: str, photos: Photos, start: Trained | None = None, **change: object
    ) -> Trained:
        keys = conventional(seeded_keys(self.options, photos), 0, 0)
        epochs = choose_recipe("default", keys, len(photos.train), self.epochs).epochs
        recipe = Recipe(epochs=epochs, batch_size=16, learning_rate=_RESNET_RATE)
        classes, title = keys.network.classes, f"{self.title}: {title}"
        head = {"head.weight": torch.zeros(classes, 512), "head.bias": torch.zeros(classes)}
        start = start or Trained(RESNET.name, keys, Resnet(keys.network, self.public | head), 0)
        recipe = recipe.model_copy(update=change)
        return self.runs.train(title, keys, recipe, photos, start=start, build=Resnet)


def _weights(model: Trained) -> Weights:
    return {name: tensor.cpu() for name, tensor in model.network.state_dict().items()}
