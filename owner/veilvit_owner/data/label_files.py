"""A CSV of files and labels, as spreadsheets save it."""

import csv
import functools
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import charset_normalizer

from veilvit_shared.errors import InputError
from veilvit_shared.photos.finding import is_clutter, is_photo

SUFFIXES = (".csv", ".tsv", ".txt")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MAX_BYTES = 256 * 2**20
_LABEL_TITLE = re.compile(r"(label|class|category|target)(e?s|[ _-]?name)?", re.IGNORECASE)
_FILE_TITLE = re.compile(r"(file|image|photo|path)([ _-]?(name|path))?", re.IGNORECASE)
_SPLIT_TITLE = re.compile(r"split|subset|set", re.IGNORECASE)
_SEPARATORS = ",;\t|"
_ROWS_SAMPLED = 200
_HINT = "Give it the columns file and label, with paths that start from its own folder."

_Row = tuple[int, list[str]]  # its line's number, and its cells


class Entry(NamedTuple):
    line: int
    path: Path | None  # None if the row names no photo
    label: str
    split: str


def read_entries(table: Path) -> Iterator[Entry]:
    """Every row under the header that is not empty."""
    rows = _rows(table)
    first = next(n for n, (_, cells) in enumerate(rows) if _names_a_photo(cells))
    above = [row for row in rows[:first] if sum(map(bool, row[1])) > 1]
    # The header is the last row up there that names no file, such as a raw photo.
    titles = [row for row in above if not any(re.search(r"\.\w{3,4}$", cell) for cell in row[1])]
    header_line, header = titles[-1] if titles else (0, [])
    rows = [row for row in above if row[0] > header_line] + rows[first:]
    file, label, split = _columns(table, header, [cells for _, cells in rows if cells != header])
    locate = _locator(table.parent, [cells[file] for _, cells in rows if len(cells) > file])
    for line, cells in rows:
        if header and any(cells[len(header) :]):
            raise InputError(
                f"{table}, line {line}, has more cells than the header.",
                "Put quotes around a name that holds the separator.",
            )
        name, labelled, part = (
            cells[n] if n is not None and n < len(cells) else "" for n in (file, label, split)
        )
        base, spaced = PureWindowsPath(name).name, " ".join(labelled.split())
        if cells != header and not is_clutter(base):
            yield Entry(line, locate(name) if is_photo(base) else None, spaced, part)


def _rows(table: Path) -> list[_Row]:
    if table.stat().st_size > MAX_BYTES:
        raise InputError(f"{table} is over {MAX_BYTES // 2**20} MiB.", "Keep only two columns.")
    # Which code page any other file is in can only be guessed, and a guess would garble names.
    found = charset_normalizer.from_path(
        table, cp_isolation=["utf_8", "utf_16"], threshold=9
    ).best()
    if found is None:
        raise InputError(f"{table} is not UTF-8 or UTF-16 text.", 'Save it as "CSV UTF-8".')
    text = str(found).replace("\ufeff", "")

    def fit(separator: str) -> tuple[int, int]:
        """How many rows name a photo, and how many in all have as many cells as those."""
        sample = "\n".join(text[: 2**17].splitlines()[:_ROWS_SAMPLED])
        rows = [cells for _, cells in _parse(table, sample, separator, False)]
        widths = [len(cells) for cells in rows if _names_a_photo(cells)]
        return len(widths), sum([len(cells)] == widths[:1] for cells in rows)

    separator = max(_SEPARATORS, key=fit)
    if not fit(separator)[0]:
        raise InputError(f"{table} has no row with a photo's file name and a label.", _HINT)
    return list(_parse(table, text, separator, True))


def _parse(table: Path, text: str, separator: str, strict: bool) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [unicodedata.normalize("NFC", cell.strip()) for cell in row]
            if strict and any(
                is_photo(part) for c in cells if "\n" in c for part in re.split(r"[\n,;\t|]", c)
            ):
                raise csv.Error("a quote is not closed")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{table}, line {line}: {error}.", "Correct that line.") from None


def _names_a_photo(cells: list[str]) -> bool:
    return len(cells) > 1 and any(is_photo(PureWindowsPath(cell).name) for cell in cells)


def _columns(table: Path, header: list[str], rows: list[list[str]]) -> tuple[int, int, int | None]:
    """Those of the file, the label and the split."""
    sample = [(n, cell) for cells in rows[:_ROWS_SAMPLED] for n, cell in enumerate(cells) if cell]
    photos = Counter(n for n, cell in sample if is_photo(PureWindowsPath(cell).name))
    files, titled, splits = (
        [n for n, title in enumerate(header) if pattern.fullmatch(title)]
        for pattern in (_FILE_TITLE, _LABEL_TITLE, _SPLIT_TITLE)
    )
    file = max(photos, key=lambda n: (n in files, photos[n]))
    others = sorted({n for n, _ in sample} - {file})
    not_splits = {n for n, cell in sample if cell.lower() not in SPLIT_NAMES} | set(titled)
    if len(others) > 1:  # a column of nothing but splits is one, whatever its title
        splits += (n for n in others if n not in not_splits)
    split = splits[0] if splits else None
    labels = [n for n in titled if n in others] or [n for n in others if n != split]
    if len(labels) != 1:
        cause = "has no labels" if not labels else "has several columns that could be the label"
        raise InputError(f"{table} {cause}.", "Give just one column the title label.")
    return file, labels[0], split


def _locator(root: Path, names: list[str]) -> Callable[[str], Path]:
    """Finds a file as the system that wrote its path would have."""

    @functools.cache
    def listing(folder: Path) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        with suppress(OSError):
            for path in folder.iterdir():
                found.setdefault(_folded(path.name), []).append(path)
        return found

    def follow(parts: tuple[str, ...]) -> Path:
        path = root
        for part in parts:
            alike = listing(path).get(_folded(part), [])
            path = alike[0] if len(alike) == 1 else path / part
        return path

    # Whole paths from another machine: the start that stood for `root` there.
    whole = (PureWindowsPath(name) for name in names[:_ROWS_SAMPLED])
    starts = Counter(
        path.parts[:cut]
        for path in whole
        for cut in range(1, len(path.parts) * bool(path.anchor))
        if follow(path.parts[cut:]).is_file()
    )
    start = max(starts, key=starts.__getitem__, default=())

    def locate(name: str) -> Path:
        written = PureWindowsPath(name)  # it takes either kind of slash
        if not written.anchor:
            return follow(written.parts)
        here = Path(written.as_posix())
        if here.is_file() or not start or written.parts[: len(start)] != start:
            return here
        return follow(written.parts[len(start) :])

    return locate


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
