"""The rows of a table of labels, as spreadsheets and labelling tools save it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from veilvit_owner.data.conventions import split_of
from veilvit_owner.data.photo_files import photo_bytes, size_of
from veilvit_shared.errors import InputError
from veilvit_shared.photos.finding import has_photo_suffix

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
MAX_BYTES, MAX_JSON_BYTES = 256 * 2**20, 32 * 2**20
MAX_ROWS, _MAX_COLUMNS = 500_000, 20_000
_MAX_LINES = 2**20 + 1  # a spreadsheet may save all of its empty rows
_SEPARATORS = ",;\t| "
_ROWS_SAMPLED = 200
# In a list that spaces separate, a name may hold spaces too.
_NAME_AND_LABEL = re.compile(r"(.{1,1000}?\.\w{3,4}|\S+) +(.+)")

Row = tuple[int, list[str]]  # its line's number, and its cells


class Table(NamedTuple):
    place: Path
    header: list[str]
    rows: Callable[[], Iterator[Row]]  # read anew each time, so that they take no memory
    row_is: str = "line"


def read_table(path: Path) -> Table:
    is_json = path.suffix.lower().startswith(".json")
    if size_of(path) > (most := MAX_JSON_BYTES if is_json else MAX_BYTES):
        raise InputError(f"{path} is over {most // 2**20} MiB.", "Save two columns of it as CSV.")
    # Which code page any other file is in can only be guessed, and a guess would garble names.
    found = charset_normalizer.from_bytes(
        photo_bytes(path), cp_isolation=["utf_8", "utf_16"], threshold=9
    ).best()
    if found is None:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text.", 'Save it as "CSV UTF-8".')
    text = re.sub("[\ufeff\0]", "", str(found))
    if max(map(text.count, "\r\n")) > _MAX_LINES and not is_json:
        raise too_many_rows(path)
    return _from_json(path, text) if is_json else _from_csv(path, text)


def too_many_rows(path: Path) -> InputError:
    return InputError(f"{path} has over {MAX_ROWS:,} rows.", "Keep a part of them.")


def cell_of(value: Any) -> str:
    """A value that JSON or a program gave, as a CSV would hold it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return cell_of(value[0]) if len(value) == 1 else str(list(value) or "")
    if isinstance(value, float) and value.is_integer():  # pandas, in a column with gaps
        value = int(value)
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def _from_csv(path: Path, text: str) -> Table:
    start = "\n".join(text[: 2**17].splitlines()[:_ROWS_SAMPLED])

    def fit(separator: str) -> tuple[int, bool, int]:
        """The rows that name a photo, and then those that have as many cells as the last."""
        rows = [cells for _, cells in _parse(path, start, separator, False) if len(cells) > 1]
        even = sum(len(cells) == len(rows[-1]) for cells in rows)
        return sum(map(_names_a_photo, rows)), bool(rows) and separator != " ", even

    separator = max(_SEPARATORS, key=fit)
    top = list(islice(_parse(path, text, separator, True), _ROWS_SAMPLED))
    filled = [row for row in top if sum(map(bool, row[1])) > 1]
    if first := next((line for line, cells in top if _names_a_photo(cells)), None):
        # The header is the last row up there that names no file, such as a raw photo.
        above = [row for row in filled if row[0] < first]
        titles = [row for row in above if not any(re.search(r"\.\w{3,4}$", c) for c in row[1])]
        header_line, header = titles[-1] if titles else (0, [])
        first = next((line for line, _ in above if line > header_line), first)
    elif filled:  # of ids, where a first row that names a photo is found out later
        header_line, header = filled[0]
        first = header_line + 1
    else:
        raise InputError(f"{path} has no row with a photo and a label.", "Give it both columns.")

    def rows() -> Iterator[Row]:
        for line, cells in _parse(path, text, separator, True):
            if line >= first and header and any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}, has more cells than the header.",
                    "Put quotes around a name that holds the separator.",
                )
            if line >= first and cells != header:
                yield line, cells

    return Table(path, header, rows)


def _parse(path: Path, text: str, separator: str, strict: bool) -> Iterator[Row]:
    lines = (found[0] for found in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text))
    reader = csv.reader(lines, delimiter=separator.replace(" ", "\0"), skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if len(row) > _MAX_COLUMNS and strict:
                raise csv.Error(f"it has over {_MAX_COLUMNS:,} cells")
            if separator == " " and row and (found := _NAME_AND_LABEL.fullmatch(row[0].strip())):
                name, words = found[1], found[2].split()
                several = all(map(str.isdecimal, words)) or split_of(words[-1])
                row = [name, *words] if several else [name, found[2]]
            cells = [unicodedata.normalize("NFC", cell.strip()) for cell in row]
            broken = (part for c in cells if "\n" in c for part in re.split(r"[\n,;\t|]", c))
            if strict and any(map(has_photo_suffix, broken)):
                raise csv.Error("a quote is not closed")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}.", "Correct that line.") from None


def _names_a_photo(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(has_photo_suffix, cells))


def _from_json(path: Path, text: str) -> Table:
    try:
        if path.suffix.lower() == ".jsonl":
            text = f"[{','.join(filter(str.strip, io.StringIO(text)))}]"
        records = [_flattened(record) for record in json.loads(text)]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        hint = "Give a list with a record for each photo, as Label Studio exports it, or a CSV."
        raise InputError(f"{path} is not a JSON list of photos and labels.", hint) from None
    header = list(dict.fromkeys(title for record in records for title in record))[:_MAX_COLUMNS]

    def rows() -> Iterator[Row]:
        return enumerate(([cell_of(each.get(title)) for title in header] for each in records), 1)

    return Table(path, header, rows, "record")


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Label Studio's full export holds each photo's choices deep inside."""
    if not ("data" in record and "annotations" in record):
        return dict(record.items())
    results = (result["value"] for each in record["annotations"] for result in each["result"])
    choices = {choice for value in results for choice in value.get("choices", ())}
    return record["data"] | {"label": sorted(choices)}
