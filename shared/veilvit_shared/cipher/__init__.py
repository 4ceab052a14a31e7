"""The two schemes that encrypt an image, in numpy alone: `paper` and `mosaic`."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.cipher.paper import Paper
from veilvit_shared.cipher.tiling import Scheme

SCHEMES: dict[Scheme, type[Mosaic | Paper]] = {"mosaic": Mosaic, "paper": Paper}


def _scheme_named(cipher: Any) -> Any:
    match cipher:
        case Cipher():
            return cipher.tiling.scheme
        case {"tiling": {"scheme": str(scheme)}}:
            return scheme


# The type of a field that stores a cipher.
AnyCipher = Annotated[
    Annotated[Mosaic, Tag("mosaic")] | Annotated[Paper, Tag("paper")], Discriminator(_scheme_named)
]
