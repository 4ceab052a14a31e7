"""Generated images that share one layout, as scans of a form do."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

FIELDS = ("Family name", "Given name", "Date of birth", "Ward", "Diagnosis", "Signature", "Notes")


def form(seed, size=264):
    """The same printed form each time, filled in differently."""
    random, font = np.random.default_rng(seed), ImageFont.load_default(30)
    page = Image.new("RGB", (500, 500), (245, 240, 225))
    draw = ImageDraw.Draw(page)
    for row, field in enumerate(FIELDS):
        top = 10 + 70 * row
        draw.rectangle((8, top, 492, top + 60), (225 - 6 * row, 232, 200 + 7 * row), "grey", 2)
        draw.text((16, top + 12), field, "black", font)
        answer = "".join(random.choice(list("abcdefghiklmnoprstuwy "), 14))
        draw.text((random.integers(210, 250), top + random.integers(5, 22)), answer, "navy", font)
    return np.asarray(page.resize((size, size)))
