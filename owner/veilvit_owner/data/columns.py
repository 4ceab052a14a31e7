"""Which columns of a table hold the file, the label, the split and the group."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from veilvit_owner.data.conventions import plain_spelling, split_of, splits_among
from veilvit_owner.data.label_files import MAX_ROWS, Row, Table, too_many_rows
from veilvit_owner.data.listing import DataSource
from veilvit_owner.data.locating import Locator
from veilvit_shared.errors import InputError
from veilvit_shared.photos.finding import has_photo_suffix

_ROWS_SAMPLED, _FILES_SAMPLED = 2000, 100
_MOST_FOLDS = 50
_FILE = re.compile(r"(file|image|img|photo|path) ?(name|path|id)?")
_LABEL = re.compile(r"(label|class|category|target|choice)(e?s| ?name)?")
_SPLIT = re.compile(r"(data ?)?set|(.* )?(split|subset|partition|train test)( (name|id|type))?")
_IS_SPLIT = re.compile(r"(?:is|in|for|used? for) ?(\w+).*|((?!valid$).+)")
_GROUPS = [  # the widest first
    re.compile(rf"{kind} ?(id|no|nr|number|uid)" + "?" * (kind == "patient"))
    for kind in ("patient", "(subject|participant|person)", "(case|study)", "lesion", "group")
]
# A row's number, and Label Studio's own columns.
_BOOKKEEPING = re.compile(
    r"|id|no|index|unnamed: \d+|annotation id|annotator|lead time|(created|updated) at"
)
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False),
}


@dataclass(frozen=True)
class Columns:
    titles: list[str]
    file: int
    labels: list[int]  # several if each class has its own column of 0 and 1
    split: int | None
    group: int | None

    def labels_in(self, cells: list[str]) -> list[str]:
        if len(self.labels) == 1:
            return [" ".join(cell(cells, self.labels[0]).split())]
        return [self.titles[n] for n in self.labels if _TRUTH.get(cell(cells, n).lower(), True)]

    def split_in(self, cells: list[str], default: str) -> str | None:
        """None if its cell is no split."""
        if self.split is None or default == "test":
            return default
        value = cell(cells, self.split)
        if (named := _split_asked(self.titles[self.split])) and value.lower() in _TRUTH:
            return named if _TRUTH[value.lower()] else "test" if named == "train" else default
        return split_of(value) if value else default

    def __str__(self) -> str:
        roles = {"files": [self.file], "labels": self.labels}
        roles |= {
            r: [n] for r, n in (("splits", self.split), ("groups", self.group)) if n is not None
        }
        used = set(chain(*roles.values()))
        unused = [n for n, title in enumerate(self.titles) if title and n not in used]
        parts = [f"{role} from {_listed(self.titles, each)}" for role, each in roles.items()]
        return ", ".join(parts) + f", and nothing from {_listed(self.titles, unused)}" * bool(
            unused
        )


def cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def has_a_label_title(table: Table) -> bool:
    return any(_LABEL.fullmatch(_plain(title)) for title in table.header)


def choose_columns(table: Table, source: DataSource, locator: Locator) -> tuple[Table, Columns]:
    """The `locator` learns where the files are. The table loses a header that is really a row."""
    if not (rows := _sample(table)):
        raise InputError(f"{table.place} lists no photos.", "Check that it is the right one.")
    width = max(map(len, [table.header, *rows]))
    values = [list(dict.fromkeys(filter(None, (cell(r, n) for r in rows)))) for n in range(width)]
    file = _file_column(table, source, locator, values)
    title = cell(table.header, file)
    if title and table.row_is == "line" and not has_photo_suffix(title) and locator.find(title):
        first, rest = [(1, table.header)], table.rows

        def with_header() -> Iterator[Row]:
            return chain(first, rest())

        table = table._replace(header=[], rows=with_header)
    titles = table.header + [""] * (width - len(table.header))
    plain = {n: _plain(title) for n, title in enumerate(titles) if n != file and values[n]}
    labels = _asked(table, source.label_column, "label")
    groups = _asked(table, source.group_column, "group")
    if labels is None:
        classes = [
            n for n, title in enumerate(titles) if title and n not in (file, *(groups or ()))
        ]
        if _is_one_hot(table, rows, classes) and not source.split_column:
            return table, Columns(titles, file, classes, None, next(iter(groups or ()), None))
        labels = [n for n, title in plain.items() if _LABEL.fullmatch(title)]
    free = {n: title for n, title in plain.items() if n not in labels}
    splits = _asked(table, source.split_column, "split")
    if splits is None:
        splits = [n for n in free if _holds_splits(titles[n], values[n], len(plain) == 1)]
    if groups is None:
        titled = [n for kind in _GROUPS for n in free if kind.fullmatch(free[n]) and len(plain) > 1]
        groups = [] if source.group_by_folder else titled[:1]
    if len(splits) > 1:
        raise _unclear(table, titles, splits, "split")
    for n in splits:
        if set(map(split_of, values[n])) == {"train"} and not all(cell(row, n) for row in rows):
            raise InputError(
                f"{table.place} marks some rows as {values[n][0]} and leaves the others empty.",
                "Give those a split too, or pass --split-column none to train on all.",
            )
    one_hot = False
    if not labels:
        labels = [n for n in free if n not in splits + groups]
        labels = [n for n in labels if not _BOOKKEEPING.fullmatch(free[n])] or labels
        one_hot = all(titles[n] and {v.lower() for v in values[n]} <= set(_TRUTH) for n in labels)
    if not labels:
        raise InputError(f"{table.place} has no labels.", "Give it a column titled label.")
    if len(labels) > 1 and not one_hot:
        raise _unclear(table, titles, labels, "label")
    return table, Columns(titles, file, labels, next(iter(splits), None), next(iter(groups), None))


def _sample(table: Table) -> list[list[str]]:
    """Spread evenly, since tables are often sorted."""
    rows, step = list[list[str]](), 1
    for number, (_, cells) in enumerate(table.rows()):
        if number >= MAX_ROWS:
            raise too_many_rows(table.place)
        if number % step == 0:
            rows.append(cells)
        if len(rows) == 2 * _ROWS_SAMPLED:
            rows, step = rows[::2], 2 * step
    return rows


def _file_column(
    table: Table, source: DataSource, locator: Locator, values: list[list[str]]
) -> int:
    samples = [each[:: len(each) // _FILES_SAMPLED + 1] for each in values]
    titled = [n for n, title in enumerate(table.header) if _FILE.fullmatch(_plain(title))]
    named = [n for n, each in enumerate(values) if any(map(has_photo_suffix, each))]
    columns = (
        _asked(table, source.file_column, "file") or [n for n in named if n in titled] or named
    )
    if len(columns) != 1:
        found = {n: locator.learn(samples[n]) for n in columns or range(min(len(values), 50))}
        # Small numbers, such as labels, may name files by chance.
        most = max(found.values(), default=0)
        best = [n for n in found if found[n] and 2 * found[n] > most]
        columns = [n for n in best if n in titled] or best or columns
    if not columns:
        raise InputError(
            f"{table.place} has no row with a photo's file name, or with the id of a photo in "
            f"{locator.root.absolute()}.",
            "Name the photos' folder with --images, and their column with --file-column.",
        )
    if len(columns) > 1:
        raise _unclear(table, table.header, columns, "file")
    locator.learn(samples[columns[0]])
    return columns[0]


def _asked(table: Table, title: str | None, role: str) -> list[int] | None:
    """By its title, or else by its number."""
    if title is None:
        return None
    title = str(title)
    exact = [n for n, own in enumerate(table.header) if own == title]
    alike = exact or [n for n, own in enumerate(table.header) if _plain(own) == _plain(title)]
    if alike:
        return alike[:1]
    if role in ("split", "group") and title.lower() in ("", "none"):
        return []
    if title.isdecimal() and 0 < int(title) <= len(table.header or next(table.rows())[1]):
        return [int(title) - 1]
    own = _listed(table.header, list(range(len(table.header))), 12) or "untitled"
    raise InputError(
        f"{table.place} has no column {title!r}. Its columns are {own}.",
        f"Give --{role}-column one of their titles, or its number from 1.",
    )


def _is_one_hot(table: Table, rows: list[list[str]], columns: list[int]) -> bool:
    """Then its titles are classes, even "train" or "target"."""
    expected = sorted("1" + "0" * (len(columns) - 1))
    one_each = all(sorted(cell(row, n) for n in columns) == expected for row in rows)
    return len(columns) > 1 and (one_each or table.place.name == "_classes.csv")


def _holds_splits(title: str, values: list[str], is_all_that_is_left: bool) -> bool:
    if _SPLIT.fullmatch(_plain(title)):
        return True
    if _split_asked(title) and {value.lower() for value in values} <= set(_TRUTH):
        return True
    splits = list(splits_among(values).values())
    if len(splits) == len(values):
        return not is_all_that_is_left or "test" in splits
    # With any test rows it must count as one, whatever its title or its other values.
    return "test" in splits and not is_all_that_is_left and len(values) < _MOST_FOLDS


def _split_asked(title: str) -> str | None:
    """Of a column such as is_valid."""
    found = _IS_SPLIT.fullmatch(_plain(title))
    return split_of(found[1] or found[2]) if found else None


def _unclear(table: Table, titles: list[str], columns: list[int], role: str) -> InputError:
    return InputError(
        f"{table.place} has several columns that could be the {role}: {_listed(titles, columns)}.",
        f"Name one with --{role}-column.",
    )


def _listed(titles: list[str], columns: list[int], most: int = 6) -> str:
    names = [repr(cell(titles, n)) if cell(titles, n) else f"column {n + 1}" for n in columns]
    return " / ".join([*names[:most], *["…"] * (len(names) > most)])


def _plain(title: str) -> str:
    return plain_spelling(title.replace("-", " "))
