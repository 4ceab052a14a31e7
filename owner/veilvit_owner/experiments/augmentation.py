"""The thesis's augmentation. It is for local runs only: uploaded views would fill mosaic's gaps."""

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.training.examples import Indices, RowFile


class Augmented:
    """Plain photos, which are varied and then encrypted each time they are read."""

    def __init__(self, photos: RowFile, cipher: Cipher) -> None:
        self._photos, self._cipher = photos, cipher

    def __getitem__(self, images: Indices) -> Pixels:
        # Each epoch has other batches, and a resumed run has the same ones.
        random = np.random.default_rng(images)
        return self._cipher.encrypt(np.stack([vary(each, random) for each in self._photos[images]]))


def vary(pixels: Pixels, random: np.random.Generator) -> Pixels:
    image = Image.fromarray(pixels)
    if random.random() < 0.5:
        image = ImageOps.mirror(image)
    image = image.rotate(random.uniform(-35, 35))
    if random.random() < 0.5:
        image = ImageEnhance.Sharpness(image).enhance(2)
    return np.asarray(image)
