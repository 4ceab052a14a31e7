"""Predictions as a table, JSON lines or CSV. A file's or a class's name stays text in each."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from veilvit_client.client import Prediction
from veilvit_shared.errors import PhotoError
from veilvit_shared.terminal import printable

Format = Literal["table", "json", "csv"]
Results = Iterable[tuple[Path, Prediction | PhotoError]]
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms
_WIDEST_NAME = 60
_FAMILIAR = {True: "familiar", False: "unfamiliar", None: ""}


def lines(form: Format, results: Results, files: Sequence[Path], top: int) -> Iterator[str]:
    if form == "table":
        return _table(results, min(max(len(printable(str(file))) for file in files), _WIDEST_NAME))
    return _json(results) if form == "json" else _csv(results, top)


def _table(results: Results, width: int) -> Iterator[str]:
    for file, result in results:
        if isinstance(result, PhotoError):
            answer = f"error: {result}"
        else:
            answer = "  ".join(f"{score.label} {score.confidence:.1%}" for score in result.top)
            answer = f"unfamiliar  (nearest: {answer})" if result.familiar is False else answer
            answer += f"  (version {result.version})" * (result.version is not None)
        yield f"{printable(str(file)):{width}}  {printable(answer)}"


def _json(results: Results) -> Iterator[str]:
    for file, result in results:
        fields = {"error": str(result)} if isinstance(result, PhotoError) else asdict(result)
        yield json.dumps({"file": str(file), **fields})


def _csv(results: Results, top: int) -> Iterator[str]:
    yield csv_header(top)
    for file, result in results:
        yield csv_line(str(file), result, top)


def csv_header(top: int) -> str:
    ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    titles = (title + rank for rank in ranks for title in ("label", "confidence"))
    return _csv_row(["file", *titles, "error", "version", "familiar", "nearest"])


def csv_line(file: str, result: Prediction | PhotoError, top: int) -> str:
    if isinstance(result, PhotoError):
        return _csv_row([file, *[""] * (2 * top), str(result), "", "", ""])
    nearest, *scores = (cell for s in result.top for cell in (s.label, round(s.confidence, 6)))
    unscored = [""] * 2 * (top - len(result.top))  # an earlier version may have fewer classes
    about = ("", result.version or "", _FAMILIAR[result.familiar], nearest)
    return _csv_row([file, result.label or "", *scores, *unscored, *about])


def _csv_row(cells: Iterable[object]) -> str:
    """Text is always quoted, or a spreadsheet that splits at semicolons would find new cells."""
    writer = csv.writer(row := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="")
    writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return row.getvalue()


def _as_text(cell: str) -> str:
    return "'" * cell.lstrip().startswith(_FORMULA_STARTS) + printable(cell)
