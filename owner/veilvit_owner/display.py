"""Tables and progress bars. Notes go to standard error, and results to standard output."""

from collections.abc import Iterable, Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from veilvit_owner.reporter import Reporter
from veilvit_shared.messages import ModelInfo
from veilvit_shared.terminal import printable


class _TimeLeft(TimeRemainingColumn):
    """The server's estimate where it gives one, and otherwise rich's own."""

    def render(self, task: Task) -> Text:
        seconds = task.fields.get("seconds_left") or task.time_remaining
        return Text("" if seconds is None else f"{duration(seconds)} left")


class TerminalReporter(Reporter):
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
        self._task = ""
        self._quarter = 0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text)))

    def warn(self, text: str) -> None:
        self._console.print(Text(printable(text), "yellow"))

    def progress(self, task: str, fraction: float, seconds_left: float | None = None) -> None:
        if task != self._task:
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


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200  # a pipe has no width to fit
    console.print(table)


def print_models(models: Iterable[ModelInfo]) -> None:
    header = ("Model", "Scheme", "Backbone", "Photos", "State", "Validation", "Served")
    print_table(header, map(_model_row, models))


def print_status(model: ModelInfo) -> None:
    print_models([model])
    if model.job and model.job.progress.history:
        print()
        best = model.job.progress.best
        rows = (
            (r.epoch, f"{r.train_loss:.3f}", f"{r.validation_accuracy:.3f}", "best" * (r == best))
            for r in model.job.progress.history
        )
        print_table(("Epoch", "Loss", "Validation", ""), rows)
    if model.job and model.job.error:
        print(printable(f"Cause: {model.job.error}"))


def _model_row(model: ModelInfo) -> Sequence[object]:
    state, best = model.state, model.job.progress.best if model.job else None
    if model.job and state == "running" and model.job.progress.seconds_left is not None:
        state += f", {duration(model.job.progress.seconds_left)} left"
    return (
        model.name,
        "mosaic" if model.network.positions == "shared" else "paper",
        model.network.architecture,
        sum(model.images.values()),
        state,
        f"{best.validation_accuracy:.3f}" if best else "-",
        "yes" if model.served else "no",
    )
