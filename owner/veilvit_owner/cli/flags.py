"""Arguments and options that several of the owner's commands take."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from veilvit_owner.cli.display import Output, TerminalReporter
from veilvit_owner.data.listing import DataSource
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.owner import Owner
from veilvit_owner.settings import Settings
from veilvit_shared.cipher.tiling import Scheme
from veilvit_shared.protocol.backbones import DEFAULT_BACKBONE

Connect = Callable[[], Owner]
Chosen = dict[str, Any]  # those of `Options` whose flags were given

_SETTINGS, _RESEARCH, _READING = "Settings", "Research options", "How the photos are read"
_PHOTOS = "A folder or zip with a folder for each class, or a CSV of file and label."
_EPOCHS = "Passes over the photos. By default, the recipe chooses by their number."
_RECIPE = "How to train: default, or paper for the paper's own 50 epochs of SGD."
_SCHEME = "mosaic, the default, hides more. paper is more accurate, but a server can undo it."
_KEEP = "Send near-duplicates as they are, although in mosaic they give their scene away."
_LAYOUT = "Send images that share one layout, such as forms, although mosaic can't hide them."
_WINDOW = "The values of a scan that become black and white, or each to scale each by itself."
_LEVEL = "1 if the outer folders are the classes, and 2 if those inside them are."
_BY_FOLDER = "Keep each subfolder's photos on one side of the split."
_FIXED = "How many {} the model key leaves in place (the paper's {}). The default is 0."


def option(text: str, value: str | None = None, *names: str, **settings: Any) -> Any:
    """`value` is what the help calls the option's value."""
    return typer.Option(*names, help=text, metavar=value, **settings)


Model = Annotated[str, typer.Argument(help="The model's name.")]
# With any of its flags, a command receives a `DataSource` in place of the path.
Photos = Annotated[Path, typer.Argument(help=_PHOTOS)]
MaybePhotos = Annotated[Path | None, typer.Argument(help=_PHOTOS)]
Name = Annotated[str, option("The model's name, which the server sees.")]
OutFile = Annotated[Path, option("The file to write.", "FILE")]
Epochs = Annotated[int | None, option(_EPOCHS, "N")]
Recipe = Annotated[RecipeName | None, option(_RECIPE, rich_help_panel=_RESEARCH)]
Detach = Annotated[bool, option("Return as soon as training is queued.", None, "--detach")]
Yes = Annotated[bool, option("Don't ask first.", None, "--yes", "-y")]
Version = Annotated[int | None, option("The version. The default is the served one.", "N", min=1)]
KeepNearDuplicates = Annotated[bool, option(_KEEP, None, "--keep-near-duplicates")]
KeepSharedLayout = Annotated[bool, option(_LAYOUT, None, "--keep-shared-layout")]


def _flag(flag: str, kind: Any, text: str, panel: str | None = _SETTINGS) -> inspect.Parameter:
    name, _, value = flag.partition(" ")
    annotation = Annotated[kind | None, option(text, value or None, name, rich_help_panel=panel)]
    field = name.removeprefix("--").replace("-", "_")
    return inspect.Parameter(
        field, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_JSON = _flag("--json", bool, "Print the result as JSON.")
_HOME = _flag("--home FOLDER", Path, "Where the keys are: $VEILVIT_HOME, or else ~/.veilvit.")
_GROUPS = {
    "options": [
        _flag("--scheme", Scheme, _SCHEME, None),
        _flag("--backbone", str, f"A timm ViT or Swin. The default is {DEFAULT_BACKBONE}.", None),
        _flag("--keep-near-duplicates", bool, _KEEP, None),
        _flag("--keep-shared-layout", bool, _LAYOUT, None),
        _flag("--window LOW:HIGH", str, _WINDOW, _READING),
        _flag("--fixed-blocks N", int, _FIXED.format("blocks of an image", "N_bs"), _RESEARCH),
        _flag("--fixed-pixels N", int, _FIXED.format("values of a block", "N_ps"), _RESEARCH),
        _flag("--patch-size N", int, "A patch's side in pixels, if not the backbone's.", _RESEARCH),
    ],
    "photos": [
        _flag("--file-column TITLE", str, "A table's column of files or ids.", _READING),
        _flag("--label-column TITLE", str, "Its column of labels.", _READING),
        _flag("--split-column TITLE", str, "Its column of splits, or none.", _READING),
        _flag("--group-column TITLE", str, "Its column of patients or sites, or none.", _READING),
        _flag("--images FOLDER", Path, "The folder that its paths start from.", _READING),
        _flag("--class-level N", int, _LEVEL, _READING),
        _flag("--group-by-folder", bool, _BY_FOLDER, _READING),
    ],
    "connect": [
        _flag("--server URL", str, "The server: $VEILVIT_SERVER, or else http://127.0.0.1:8420."),
        _flag("--token", str, "Your token. $VEILVIT_TOKEN is safer, since others can see flags."),
        _HOME,
        _flag("--ca-file FILE", Path, "A private authority's certificate, or $VEILVIT_CA_FILE."),
        _flag("--allow-http", bool, "Allow plain HTTP to another machine, or $VEILVIT_ALLOW_HTTP."),
    ],
    "home": [_HOME],
    "reporter": [],
}


def as_command(function: Callable[..., Output]) -> Callable[..., None]:
    """Give it --json, and the flags behind its `photos`, `options`, `connect` and `home`."""
    own = inspect.signature(function).parameters
    groups = {name: flags for name, flags in _GROUPS.items() if name in own}

    @functools.wraps(function)
    def command(json: bool | None, **given: Any) -> None:
        path = given.get("photos")
        with TerminalReporter() as reporter, ExitStack() as opened:
            build: dict[str, Callable[..., object]] = {
                "options": dict,
                "photos": lambda **s: DataSource(path, **s) if s and path else path,
                "connect": lambda **s: lambda: opened.enter_context(Owner(**s, reporter=reporter)),
                "home": lambda **settings: Home(Settings.read(**settings).home),
                "reporter": lambda: reporter,
            }
            for name, flags in groups.items():
                values = {flag.name: given.pop(flag.name) for flag in flags}
                given[name] = build[name](**{f: v for f, v in values.items() if v is not None})
            output = function(**given)
        output.show(bool(json))

    flat = [parameter for name, parameter in own.items() if name not in groups or name == "photos"]
    flat += [*(flag for flags in groups.values() for flag in flags), _JSON]
    command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return command


def parse_time(text: str) -> timedelta:
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
    if not (found := re.fullmatch(r"(\d{1,7}) ?([smhdw])", text.strip())):
        raise typer.BadParameter("write it like 90m, 12h, 30d or 2w.")
    return timedelta(**{units[found[2]]: int(found[1])})
