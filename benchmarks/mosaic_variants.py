"""Plot accuracy against neighbours restored, for variants of mosaic.

Usage: python benchmarks/mosaic_variants.py FLOWERS OUT.png

Each variant gets an attack trained for it. Accuracy is the frozen-backbone probe that `train`
uses for its estimate: lower than after fine-tuning, and far quicker.
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from veilvit_owner import Options, Reporter
from veilvit_owner.audit.attacks import QUICK, Attacks
from veilvit_owner.audit.run import FRAGMENTS
from veilvit_owner.datasets import find_dataset
from veilvit_owner.estimate import Probe
from veilvit_owner.keys import make_keys
from veilvit_owner.sampling import draw_sample
from veilvit_shared.backbones import DEFAULT_BACKBONE
from veilvit_shared.tiling import Tiling

BUDGET = QUICK._replace(photos=700, targets=60, neighbour_steps=600)
DEFAULT = Options().tiling()
BARE = DEFAULT.model_copy(update={"tint": (0, 0), "grain": 0})
VARIANTS = {
    "100 tiles": BARE.model_copy(update={"image_size": 220}),
    "144 tiles": BARE,
    "144 tiles, grain": BARE.model_copy(update={"grain": DEFAULT.grain}),
    "144 tiles, grain, tint (default)": DEFAULT,
    "100 tiles, 32-px cells, grain": BARE.model_copy(
        update={"image_size": 320, "cell": 32, "grain": DEFAULT.grain}
    ),
}


def measure(folder: Path, tiling: Tiling) -> tuple[float, float]:
    sample = draw_sample(find_dataset(folder).splits["train"], BUDGET.photos, tiling, Reporter())
    cipher = make_keys(tiling)[1]
    restored = Attacks(sample.pixels, cipher, BUDGET, Reporter()).reassembly().restored
    probe = Probe(DEFAULT_BACKBONE, tiling)
    for start in range(0, len(sample.pixels), 10):
        probe.add(cipher.unkeyed_tiles(sample.pixels[start : start + 10])[0])
    return float(restored.mean()), probe.accuracy(sample.labels)


def main() -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for name, tiling in VARIANTS.items():
        restored, accuracy = measure(Path(sys.argv[1]), tiling)
        print(f"{name:36} restored {restored:.3f}  accuracy {accuracy:.3f}", flush=True)
        axes.scatter(restored, accuracy, s=70, marker="*" if tiling == DEFAULT else "o", label=name)
    axes.axvline(FRAGMENTS, color="grey", linestyle=":")
    axes.set(xlabel="Neighbours restored (lower hides more)", ylabel="Accuracy, frozen backbone")
    axes.legend()
    figure.savefig(sys.argv[2], dpi=100)


if __name__ == "__main__":
    main()
