"""Generated scans of one printed form, each filled in differently. Nobody in them exists."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

FIELDS = ("Family name", "Given name", "Date of birth", "Ward", "Diagnosis", "Signature", "Notes")
SIDE, ROW, ENTRY = 528, 72, 220  # ENTRY is where the typed text may begin
_LETTERS = list("abcdefghiklmnoprstuwy")


def typed_form(seed: int, coloured: bool, slip: float = 0) -> tuple[Image.Image, list[str]]:
    """With its entries. The page may `slip` by so many pixels on the scanner, and tilt a little."""
    random, font = np.random.default_rng(seed), ImageFont.load_default(28)
    page, entries = Image.new("RGB", (SIDE, SIDE), "white"), []
    draw = ImageDraw.Draw(page)
    for row, field in enumerate(FIELDS):
        top, fill = 12 + ROW * row, (225 - 6 * row, 232, 200 + 7 * row) if coloured else "white"
        draw.rectangle((8, top, SIDE - 8, top + ROW - 10), fill, "grey", 2)
        draw.text((16, top + 14), field, "black", font)
        entries.append("".join(random.choice(_LETTERS, random.integers(6, 15))))
        draw.text((ENTRY + 10, top + 14), entries[-1], "black", font)
    across, down, tilt = random.uniform(-slip, slip, 3)
    moved = {"translate": (across, down), "fillcolor": "white"}
    return page.rotate(tilt / 10, Image.Resampling.BICUBIC, **moved), entries
