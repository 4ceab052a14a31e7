"""What an experiment found, as a table, JSON and a picture."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from veilvit_shared.files import replace_private
from veilvit_shared.intervals import Measured


@dataclass(frozen=True)
class Findings:
    name: str
    rows: list[dict[str, Any]]  # each has every column, in order; None is an empty cell
    notes: list[str]
    picture: bytes  # a PNG
    headline: dict[str, Any] = field(default_factory=dict)

    @property
    def header(self) -> list[str]:
        return [column.replace("_", " ").capitalize() for column in self.rows[0]]

    @property
    def cells(self) -> list[list[str]]:
        return [[_cell(value) for value in row.values()] for row in self.rows]

    def summary(self) -> dict[str, Any]:
        whole = self.headline | {"rows": self.rows, "notes": self.notes}
        return json.loads(json.dumps(whole, default=asdict))

    def save(self, out: Path) -> list[Path]:
        lines = [self.header, ["---"] * len(self.header), *self.cells]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        contents = {
            "md": "\n\n".join([table, *self.notes]).encode() + b"\n",
            "json": json.dumps(self.summary(), indent=1).encode(),
            "png": self.picture,
        }
        files = {out / f"{self.name}.{suffix}": content for suffix, content in contents.items()}
        for path, content in files.items():
            replace_private(path, content)
        return list(files)


def new_plot(panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(8, 3.7 * panels), 3.8), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def error_bars(axes: Axes, places: list[Any], values: list[Measured], **style: Any) -> None:
    errors = [[max(a.value - a.low, 0) for a in values], [max(a.high - a.value, 0) for a in values]]
    axes.errorbar(places, [each.value for each in values], errors, marker="o", capsize=3, **style)


def as_png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(round(value, 4) if isinstance(value, float) else value)
