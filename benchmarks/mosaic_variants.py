"""Plot accuracy against neighbours restored, for variants of mosaic.

Usage: python benchmarks/mosaic_variants.py FLOWERS OUT.png

Each tiling gets an attack trained for it. Accuracy is that of the frozen-backbone probe behind
`train`'s estimate: lower than after fine-tuning, and far quicker.
"""

import functools
import sys
from pathlib import Path

from matplotlib.figure import Figure

from veilvit_owner import Options, Reporter
from veilvit_owner.audit.attacks import QUICK, Attacks
from veilvit_owner.audit.run import FRAGMENTS
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.sampling import Sample, draw_sample
from veilvit_owner.method.keys import make_keys
from veilvit_owner.workflow.estimate import Probe
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.protocol.backbones import DEFAULT_BACKBONE

BUDGET = QUICK._replace(photos=700, targets=60, neighbour_steps=800)
DINOV2 = "vit_small_patch14_dinov2"
DEFAULT = Options().tiling()
BARE = DEFAULT.model_copy(update={"tint": (0, 0), "grain": 0})
VARIANTS = {
    "100 tiles, no grain or tint": (BARE.model_copy(update={"image_size": 220}), DEFAULT_BACKBONE),
    "No grain or tint": (BARE, DEFAULT_BACKBONE),
    "No tint": (DEFAULT.model_copy(update={"tint": (0, 0)}), DEFAULT_BACKBONE),
    "Default": (DEFAULT, DEFAULT_BACKBONE),
    "DINO ViT-S": (DEFAULT, "vit_small_patch16_224.dino"),
    "ViT-B": (DEFAULT, "vit_base_patch16_224"),
    "14-px tiles, DINOv2": (Options(backbone=DINOV2).tiling(), DINOV2),
}


@functools.lru_cache(maxsize=1)
def attack(folder: Path, tiling: Tiling) -> tuple[Sample, float]:
    sample = draw_sample(find_dataset(folder).splits["train"], BUDGET.photos, tiling, Reporter())
    attacks = Attacks(sample.pixels, make_keys(tiling)[1], BUDGET, Reporter())
    return sample, float(attacks.reassembly().restored.mean())


def measure(folder: Path, tiling: Tiling, backbone: str) -> tuple[float, float]:
    probe, cipher = Probe(backbone, tiling), make_keys(tiling)[1]
    sample, restored = attack(folder, tiling)
    for start in range(0, len(sample.pixels), 4):
        probe.add(cipher.unkeyed_tiles(sample.pixels[start : start + 4])[0])
    return restored, probe.accuracy(sample.labels)


def plot(points: dict[str, tuple[float, float]], out: Path) -> None:
    figure = Figure((8, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, point), marker in zip(points.items(), "sDv*^PX", strict=True):
        axes.scatter(*point, s=220 if marker == "*" else 60, marker=marker, label=name)
    axes.axvline(FRAGMENTS, color="grey", linestyle=":")
    axes.set(xlabel="Neighbours restored (lower hides more)", ylabel="Accuracy, frozen backbone")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(out, dpi=100)


def main() -> None:
    points = {}
    for name, (tiling, backbone) in VARIANTS.items():
        points[name] = restored, accuracy = measure(Path(sys.argv[1]), tiling, backbone)
        print(f"{name:30} restored {restored:.3f}  accuracy {accuracy:.3f}", flush=True)
    plot(points, Path(sys.argv[2]))


if __name__ == "__main__":
    main()
