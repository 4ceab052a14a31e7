"""Check that the audit's attacks break what is known to be breakable.

Usage: python benchmarks/calibrate_audit.py FLOWERS CIFAR10
"""

import sys
from pathlib import Path

import numpy as np
from typed_forms import typed_form

from veilvit_owner import Options, Reporter
from veilvit_owner.audit.attacks import QUICK, Attacks
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.method.keys import make_keys
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.photos import read_for

PAPER = Tiling(scheme="paper", image_size=224, tile=16, cell=16)
TABLE_1 = [(0, 0), (0, 768), (49, 192), (98, 384), (196, 0), (196, 768)]
# Well under the audit's own effort, so these figures are a floor on its strength.
BUDGET = QUICK._replace(neighbour_steps=700)


def read(folder: str) -> Pixels:
    photos, _ = find_dataset(Path(folder)).for_training()
    return draw_sample(photos, BUDGET.photos, PAPER, Reporter()).pixels


def check(title: str, restored: float, least: float) -> bool:
    print(f"{title:44} {restored:.3f}  (at least {least:.2f})", flush=True)
    return restored >= least


def main() -> None:
    photos = dict(zip(("flowers", "CIFAR-10"), map(read, sys.argv[1:]), strict=True))
    passed = []
    for fixed in TABLE_1:
        cipher = make_keys(PAPER, *fixed)[1]
        outcome = Attacks(photos["flowers"][:500], cipher, BUDGET, Reporter()).ciphertext_only()
        passed.append(check(f"paper {fixed}, flowers", float(np.mean(outcome.restored)), 0.95))
    for name, cell, turned, least in [
        ("flowers", 16, False, 0.90),
        ("flowers", 22, False, 0.28),
        ("CIFAR-10", 22, False, 0.80),
        ("flowers", 22, True, 0.19),
    ]:
        tiling = Tiling(scheme="mosaic", image_size=224, tile=16, cell=cell, turned=turned)
        outcome = Attacks(photos[name], make_keys(tiling)[1], BUDGET, Reporter()).reassembly()
        title = f"{cell}-px cells, {'turned' if turned else 'upright'}, {name}"
        passed.append(check(title, float(np.mean(outcome.restored)), least))
    default = Options().tiling()
    forms = np.stack([read_for(default, typed_form(seed, True, 0)[0]) for seed in range(70)])
    few = BUDGET._replace(targets=10, neighbour_steps=200)
    outcome = Attacks(forms, make_keys(default)[1], few, Reporter()).placement()
    passed.append(check("placement, typed forms", float(np.mean(outcome.restored)), 0.30))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
