"""Fig. 4 of Horio, Nishikawa and Kiya: one image under each encryption, and under mosaic."""

from pathlib import Path

import numpy as np

from veilvit_owner.experiments.findings import Findings
from veilvit_owner.experiments.inputs import Photos, conventional, seeded_keys
from veilvit_owner.options import Options
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.photos.pictures import png, sheet
from veilvit_shared.photos.reading import read_for, short_side

_FIXED = (128, 512)


def figure4(image: Path) -> Findings:
    try:
        alone = Photos([], [], [], ["a", "b"], short_side(image))
    except PhotoError as error:
        raise InputError(f"{image}: {error.message}", error.hint) from None
    restricted = Options(scheme="paper", fixed_blocks=_FIXED[0], fixed_pixels=_FIXED[1])
    proposed, whole = seeded_keys(restricted, alone), restricted.tiling()
    panels = {
        "Plain": conventional(proposed, 0, 0),
        "Conventional, 0, 0 fixed": conventional(proposed, whole.tiles, whole.values),
        "Conventional, 128, 512 fixed": conventional(
            proposed, whole.tiles - _FIXED[0], whole.values - _FIXED[1]
        ),
        "Proposed, 128, 512 fixed": proposed,
        "mosaic": seeded_keys(Options(), alone),
    }
    pictures, rows = {}, []
    for title, keys in panels.items():
        tiling = keys.cipher.tiling
        pixels = read_for(tiling, image)[None]
        pictures[title] = list(tiling.paste(keys.cipher.encrypt(pixels)))
        places = keys.cipher.unkeyed_tiles(pixels)[1].places[0]
        orders = {"blocks_in_place": places, "values_in_place": keys.cipher.value_order}
        counts = {name: int(np.sum(each == np.arange(len(each)))) for name, each in orders.items()}
        rows.append({"panel": title} | counts)
    notes = ["How scrambled a panel looks says little: `veilvit-owner audit` shows what it hides."]
    return Findings("figure4", rows, notes, png(sheet(pictures)))
