"""The conventional method that the paper compares with: only the images are encrypted."""

import random

from veilvit_owner.method.keys import ModelKey, restricted_pair
from veilvit_shared.cipher.image_key import ImageKey


def conventional_keys(
    like: ImageKey, moved_blocks: int, moved_values: int, source: random.Random
) -> tuple[ModelKey, ImageKey]:
    """The model stays plain, and images move only so many positions. With none, all is plain."""
    blocks, values = (
        restricted_pair(len(order), len(order) - moved, source)[0]
        for order, moved in ((like.blocks, moved_blocks), (like.values, moved_values))
    )
    unmoved = ModelKey(blocks=tuple(sorted(blocks)), values=tuple(sorted(values)))
    return unmoved, ImageKey(blocks=blocks, values=values, secret=like.secret)
