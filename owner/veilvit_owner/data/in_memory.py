"""Data sets that a program holds: a pandas frame, or a sequence of images and labels.

Each image gets a path, and is fetched again whenever that is read. None is written to disk.
"""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from PIL import ExifTags

from veilvit_owner.data.label_files import Row, Table, cell_of
from veilvit_owner.data.photo_files import HeldPhotos
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.photos.reading import on_white, opened
from veilvit_shared.photos.scans import Scan

_ITEMS_FETCHED_TWICE = 12
_HINT = "Pass a path, a pandas frame, or a sequence of (image, label)."


def as_table(data: Any, held: HeldPhotos, split: str) -> Table:
    """Its images become readable through `held`."""
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        header = list(map(cell_of, data.columns))
        items: Sequence[Any] = list(data.itertuples(index=False, name=None))
    elif isinstance(data, Iterable | Sequence) or hasattr(data, "__getitem__"):
        by_position = hasattr(data, "__getitem__") and not hasattr(data, "iloc")
        items = data if by_position and hasattr(data, "__len__") else list(data)
        first = items[0] if len(items) else ()
        header = list(map(cell_of, first)) if isinstance(first, Mapping) else ["image", "label"]
    else:
        raise InputError(f"The photos are of type {type(data).__name__}.", _HINT)
    lock = threading.Lock()
    names = [
        {str(number): cell_of(name) for number, name in enumerate(_class_names(data, title))}
        for title in header
    ]

    def values(number: int) -> list[Any]:
        try:
            with lock:  # the data set may not expect threads
                item = items[number]
        except OSError as error:
            hint = "Remove that item, or give the folder itself."
            raise PhotoError(f"Item {number} can't be read: {error}.", hint) from None
        if isinstance(item, Mapping):
            return [item.get(title) for title in header]
        if not isinstance(item, tuple | list) or len(item) != len(header):
            raise InputError(f"Item {number} is not a pair of an image and a label.", _HINT)
        return list(item)

    def fetch(number: int, column: int) -> bytes:
        return as_file(values(number)[column])

    def cells(number: int) -> Iterator[str]:
        for column, value in enumerate(values(number)):
            if header[column] != "label" and _is_an_image(value):
                name = f"{split}-{number}" + f"-{column}" * bool(column) + ".tif"
                yield str(held.add(name, partial(fetch, number, column)))
            elif names[column] and not isinstance(value, str):
                yield names[column].get(text := cell_of(value), "" if text == "-1" else text)
            else:
                yield cell_of(value)

    rows: list[Row] = [(number, list(cells(number))) for number in range(len(items))]
    _refuse_random_images(held)
    return Table(held.root, header, lambda: iter(rows), "item")


@contextmanager
def held_files(photos: Iterable[Any]) -> Iterator[list[Path]]:
    """A path for each of some paths or images."""
    held = HeldPhotos()
    yield [
        Path(photo)
        if isinstance(photo, str | os.PathLike)
        else held.add(f"image-{number}", partial(as_file, photo))
        for number, photo in enumerate(photos)
    ]


def as_file(image: Any) -> bytes:
    """A file that reads as `image` does."""
    if isinstance(image, Mapping):  # Hugging Face's, when it is not decoded
        image = image["bytes"] or image["path"]
    if isinstance(image, bytes):
        return image
    file = io.BytesIO()
    with opened(image) as decoded:
        if isinstance(decoded, Scan):
            import tifffile

            kind = "rgb" if decoded.values.shape[2] == 3 else "minisblack"
            tifffile.imwrite(file, decoded.values.squeeze(), photometric=kind, metadata=None)
        else:
            flat, profile = on_white(decoded).copy(), decoded.info.get("icc_profile")
            way_up = decoded.getexif().get(tag := ExifTags.Base.Orientation, 1)
            flat.save(file, "TIFF", compression="raw", icc_profile=profile, tiffinfo={tag: way_up})
    return file.getvalue()


def _is_an_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        return {"bytes", "path"} <= value.keys()
    is_array = len(getattr(value, "shape", ())) > 1
    return not isinstance(value, os.PathLike) and (
        is_array or isinstance(value, bytes) or hasattr(value, "getbands")
    )


def _class_names(data: Any, title: str) -> Sequence[Any]:
    """torchvision and Hugging Face keep them beside the numbers."""
    if hasattr(data, "iloc"):
        return ()
    if hasattr(data, "indices") and hasattr(data, "dataset"):  # a Subset
        return _class_names(data.dataset, title)
    if isinstance(features := getattr(data, "features", None), Mapping):
        return getattr(features.get(title), "names", ())
    return list(getattr(data, "classes", ())) if title == "label" else ()


def _refuse_random_images(held: HeldPhotos) -> None:
    for name, fetch in list(held.files.items())[:_ITEMS_FETCHED_TWICE]:
        try:
            same = fetch() == fetch()
        except PhotoError:  # it is reported with the others that can't be read
            continue
        if not same:
            raise InputError(
                f"The data set gives another image each time for {Path(name).stem}.",
                "Pass it without random transforms.",
            )
