"""Tables and progress bars. Notes go to standard error, and results to standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, NamedTuple

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TimeRemainingColumn
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.errors import InputError
from veilvit_shared.intervals import Measured
from veilvit_shared.protocol import messages
from veilvit_shared.protocol.messages import ModelInfo
from veilvit_shared.terminal import printable


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Output(NamedTuple):
    """A command's result, for a program and for a person."""

    json: object
    lines: str | Sequence[str]
    tables: Sequence[Table] = ()

    def show(self, as_json: bool) -> None:
        if as_json:
            return print(json.dumps(self.json))
        console = Console()
        if not console.is_terminal:
            console.width = 200  # a pipe has no width to fit
        for header, rows in (table for table in self.tables if table.rows):
            columns = (Column(title, overflow="fold") for title in header)
            table = RichTable(*columns, box=None, pad_edge=False)
            for row in rows:
                table.add_row(*(Text(printable(str(cell))) for cell in row))
            console.print(table, "")
        for line in [self.lines] if isinstance(self.lines, str) else self.lines:
            print(printable(line))


class _TimeLeft(TimeRemainingColumn):
    """The server's estimate where it gives one, and otherwise rich's own."""

    def render(self, task: Task) -> Text:
        seconds = task.fields.get("seconds_left") or task.time_remaining
        return Text("" if seconds is None else f"{duration(seconds)} left")


class TerminalReporter(Reporter, AbstractContextManager["TerminalReporter"]):
    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), _TimeLeft())
        self._bars = Progress(
            *columns,
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task, self._quarter = "", 0

    def __exit__(self, *exception: object) -> None:
        if self._task and not self._bars.disable:
            self._bars.stop()

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text)))

    def warn(self, text: str) -> None:
        self._console.print(Text(printable(text), "yellow"))

    def confirm(self, question: str) -> bool:
        """Any answer but yes ends the command."""
        self.__exit__()  # a bar would garble the prompt
        self._task = ""
        try:
            return typer.confirm(printable(question), abort=True, err=True)
        except typer.Abort:
            if sys.stdin.isatty():
                raise
            print(file=sys.stderr)
            raise InputError(
                "Nothing was changed.", "Pass --yes to go on without being asked."
            ) from None

    def progress(self, task: str, fraction: float, seconds_left: float | None = None) -> None:
        if task != self._task:
            self._bars.start()  # not before, or it would garble a prompt
            for finished in self._bars.task_ids:
                self._bars.remove_task(finished)
            self._bars.add_task(task, total=1)
            self._task, self._quarter = task, 0
        self._bars.update(self._bars.task_ids[0], completed=fraction, seconds_left=seconds_left)
        # A log gets a few lines in place of a bar, for work long enough to have an estimate.
        if self._bars.disable and seconds_left and int(4 * fraction) > self._quarter:
            self._quarter = int(4 * fraction)
            self.note(f"{task}: {fraction:.0%}, {duration(seconds_left)} left")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def models_table(models: Iterable[ModelInfo]) -> Table:
    header = ("Model", "Scheme", "Backbone", "Photos", "State", "Validation", "Served")
    return Table(header, [_model_row(model) for model in models])


def history_tables(model: ModelInfo) -> list[Table]:
    header = ("Version", "Made", "Photos", "Validation", "Runs in", "Agrees with fp32", "")
    versions = []
    for v in model.versions:
        checks = (
            _validation(v.validation_accuracy, v.progress),
            v.serving,
            _share(v.serving.agreement),
        )
        is_served = v.number == model.served_version
        remarks = {
            "served": is_served,
            "clearly worse": not is_served and v.comparison and v.comparison.clearly_worse,
            "a faster form is being prepared": v.preparing,
            "to be erased": v.to_erase,
            "learned from removed photos": v.learned_from_removed and not v.to_erase,
        }
        remark = ", ".join(text for text, applies in remarks.items() if applies)
        versions.append((v.number, moment(v.created), v.images, *checks, remark))
    tables = [Table(header, versions)]
    if job := model.job:
        best = job.progress.best
        epochs = [
            (r.epoch, f"{r.train_loss:.3f}", f"{r.validation_accuracy:.3f}", "kept" * (r == best))
            for r in job.progress.history
        ]
        tables.append(Table(("Epoch", "Loss", "Validation", ""), epochs))
        tables.append(Table(("Time", "Event"), [(moment(e.time), e.text) for e in job.events]))
    return tables


def summary(model: ModelInfo) -> dict[str, Any]:
    headline = {"state": model.state, "validation_accuracy": _validation_accuracy(model)}
    return model.model_dump() | headline


def model_output(model: ModelInfo, next_step: str, **more: object) -> Output:
    return Output(summary(model) | more, next_step, [models_table([model])])


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def _validation_accuracy(model: ModelInfo) -> float | None:
    """That of the served version, or else the best so far."""
    found = model.served_info or (model.job.progress.best if model.job else None)
    return found.validation_accuracy if found else None


def _validation(accuracy: float | None, progress: messages.Progress | None) -> str:
    if accuracy is None or not (count := progress and progress.validation_images):
        return _share(accuracy)
    return f"{Measured.of_share(accuracy, count)} on {count} photos"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _model_row(model: ModelInfo) -> Sequence[object]:
    state, run = model.state, model.served_info or model.job
    if model.job and state == "running" and model.job.progress.seconds_left is not None:
        state += f", {duration(model.job.progress.seconds_left)} left"
    return (
        model.name,
        next(name for name, scheme in SCHEMES.items() if scheme.one_order == model.network.ordered),
        model.network.architecture,
        sum(model.images.values()),
        state,
        _validation(_validation_accuracy(model), run.progress if run else None),
        f"version {model.served_version}" if model.served else "no",
    )
