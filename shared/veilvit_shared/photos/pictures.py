"""Pictures for pages, and sheets of them with a title over each column."""

import base64
import io
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from veilvit_shared.cipher.tiling import Pixels

SIDE, _GAP, _TITLE_HEIGHT = 224, 8, 28


def data_url(pixels: Pixels, kind: str = "PNG") -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def sheet(columns: Mapping[str, Sequence[Pixels]]) -> Image.Image:
    step = SIDE + _GAP
    rows = max(map(len, columns.values()))
    page = Image.new("RGB", (len(columns) * step + _GAP, rows * step + _TITLE_HEIGHT), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    for column, (title, pictures) in enumerate(columns.items()):
        left = _GAP + column * step
        draw.text((left + SIDE / 2, _TITLE_HEIGHT / 2), title, "black", font, "mm")
        for row, pixels in enumerate(pictures):
            picture = Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.NEAREST)
            page.paste(picture, (left, _TITLE_HEIGHT + row * step))
    return page
