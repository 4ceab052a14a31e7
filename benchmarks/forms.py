"""What the audit restores of typed forms, and how much of the entered text can then be read.

Usage: python benchmarks/forms.py [FOLDER for pictures]

It needs the program tesseract. An attacker who has placed the tiles knows the gaps too, so they are
pasted with their gaps. The ceiling has every tile in its true place and pose.
"""

import difflib
import io
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from typed_forms import ENTRY, ROW, SIDE, typed_form

from veilvit_owner import Options, Reporter
from veilvit_owner.audit.attacks import QUICK, Attacks
from veilvit_owner.method.keys import make_keys
from veilvit_shared.photos import read_for

TILING = Options().tiling()
BUDGET = QUICK._replace(targets=10, neighbour_steps=200)
KINDS = {"coloured": (True, 0), "white": (False, 0), "white, slipping": (False, 8)}


def with_gaps(gapless: np.ndarray) -> np.ndarray:
    """Each gap is filled by interpolating across it."""
    lines, kept = np.arange(TILING.image_size), TILING.kept_lines
    spread = np.stack([np.interp(lines, kept, unit) for unit in np.eye(len(kept))], axis=1)
    return np.einsum("ar,rsc,bs->abc", spread, gapless, spread, optimize=True).astype(np.uint8)


def read_fields(picture: np.ndarray) -> list[str]:
    page = Image.fromarray(picture).resize((2 * SIDE,) * 2, Image.Resampling.BICUBIC)
    tops = range(20, SIDE - ROW + 20, ROW)
    first, *rest = (page.crop((2 * ENTRY, 2 * top, 2 * SIDE - 40, 2 * top + 92)) for top in tops)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
    command = ["tesseract", "-", "-", "--psm", "7"]
    text = subprocess.run(command, input=file.getvalue(), capture_output=True, check=True).stdout
    return text.decode().lower().replace(" ", "").split("\f")


def share_read(readings: list[list[str]], entries: Sequence[list[str]]) -> float:
    """The share of the entered letters that were read, in order and in their own fields."""
    pairs = [
        pair for form in zip(entries, readings, strict=True) for pair in zip(*form, strict=True)
    ]
    matches = (difflib.SequenceMatcher(None, *pair).get_matching_blocks() for pair in pairs)
    return sum(block.size for blocks in matches for block in blocks) / sum(len(a) for a, _ in pairs)


def main() -> None:
    for title, kind in KINDS.items():
        pages, entries = zip(*(typed_form(seed, *kind) for seed in range(70)), strict=True)
        photos = np.stack([read_for(TILING, page) for page in pages])
        outcome = Attacks(photos, make_keys(TILING)[1], BUDGET, Reporter()).placement()
        targets, own = photos[: BUDGET.targets], entries[: BUDGET.targets]
        shown = {
            "original": targets,
            "ceiling": [with_gaps(each) for each in TILING.paste(TILING.cut(targets))],
            "rebuilt": [with_gaps(picture) for picture in outcome.pictures],
        }
        read = {name: list(map(read_fields, pictures)) for name, pictures in shown.items()}
        shares = {name: share_read(readings, own) for name, readings in read.items()}
        shares["by chance"] = share_read(read["rebuilt"], entries[-BUDGET.targets :])
        print(f"{title}: {outcome.restored.mean():.2f} of neighbours restored. Letters read:")
        print("  " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items()), flush=True)
        if len(sys.argv) > 1:
            row = np.hstack([pictures[0] for pictures in shown.values()])
            Image.fromarray(row).save(Path(sys.argv[1], f"{title}.png"))


if __name__ == "__main__":
    main()
