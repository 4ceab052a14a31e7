"""Making the keys k_M and k_I, as in section 3.4 of Horio, Nishikawa and Kiya.

Each key is two restricted random permutations: one of an image's N blocks, of which N_bs are
fixed, and one of a block's L values, of which N_ps are fixed. With none fixed, the keys are equal
and the two encryptions cancel (section 3.5).
"""

import random
import secrets
from collections.abc import Sequence

from veilvit_shared.cipher import SCHEMES, AnyCipher
from veilvit_shared.cipher.image_key import ImageKey, Permutation
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.protocol.messages import Message

Order = tuple[int, ...]


class ModelKey(Message):
    """k_M, which never leaves the owner."""

    blocks: Permutation  # for position rows: empty in mosaic, and unused by a Swin
    values: Permutation


def can_fix(size: int, fixed: int) -> bool:
    return 0 <= fixed <= size and fixed != size - 1


def restricted_pair(size: int, fixed: int, source: random.Random) -> tuple[Order, Order]:
    """The model's permutation m and the image's permutation g.

    m leaves `fixed` secret positions in place and moves all others. g equals m on those
    others, and shuffles the fixed positions among themselves.
    """
    if not can_fix(size, fixed):
        raise ValueError(f"can't fix {fixed} of {size} positions")
    positions = source.sample(range(size), size)
    kept, moved = positions[:fixed], positions[fixed:]
    targets = list(moved)
    while any(position == target for position, target in zip(moved, targets, strict=True)):
        source.shuffle(targets)  # about e tries give a uniform derangement

    def sending_kept_to(kept_targets: Sequence[int]) -> Order:
        pairs = sorted(zip(positions, [*kept_targets, *targets], strict=True))
        return tuple(target for _, target in pairs)

    return sending_kept_to(kept), sending_kept_to(source.sample(kept, fixed))


def make_keys(
    tiling: Tiling,
    fixed_blocks: int = 0,
    fixed_pixels: int = 0,
    secret: str | None = None,
    source: random.Random | None = None,
) -> tuple[ModelKey, AnyCipher]:
    """New keys, from the operating system's randomness. Only experiments give a `source`."""
    source = source or secrets.SystemRandom()
    scheme = SCHEMES[tiling.scheme]
    blocks, values = scheme.key_sizes(tiling)
    model_blocks, image_blocks = restricted_pair(blocks, fixed_blocks, source)
    model_values, image_values = restricted_pair(values, fixed_pixels, source)
    image_key = ImageKey(
        blocks=image_blocks, values=image_values, secret=secret or secrets.token_hex(32)
    )
    return ModelKey(blocks=model_blocks, values=model_values), scheme(tiling=tiling, key=image_key)
