"""Photos that a program holds as arrays or tensors."""

from typing import Any

import numpy as np
from PIL import Image

from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.decoding import Decoded, scan_of

_CHANNELS = (1, 3, 4)
_NORMALISED = -0.25  # resampling overshoots black by less


def from_array(photo: Any) -> Decoded:
    if hasattr(photo, "detach"):  # a tensor, whose bf16 NumPy lacks
        photo = photo.detach().cpu()
        photo = photo.float() if photo.is_floating_point() else photo
    array = np.asarray(photo)
    values = array[..., None] if array.ndim == 2 else array
    if values.ndim == 3 and values.shape[0] in _CHANNELS and values.shape[2] not in _CHANNELS:
        values = np.moveaxis(values, 0, 2)
    is_image = values.ndim == 3 and values.shape[2] in _CHANNELS and values.size
    if not is_image or values.dtype.kind not in "uif":
        raise PhotoError(
            f"It is an array of {array.dtype} with shape {array.shape}.",
            "Pass numbers as (rows, columns), or with 1, 3 or 4 channels first or last.",
        )
    if values.dtype == np.uint8:
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if values.dtype.kind == "f" and values.shape[2] > 1 and values.min() < _NORMALISED:
        raise PhotoError(
            "Its colours have negative values, as after normalisation.",
            "Pass it without that step, as values from 0 to 1 or from 0 to 255.",
        )
    return scan_of(values)
