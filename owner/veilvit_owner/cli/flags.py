"""Arguments and options that several of the owner's commands take."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from veilvit_owner.cli.display import TerminalReporter
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.records import RecipeName
from veilvit_owner.owner import Owner
from veilvit_owner.settings import Settings
from veilvit_shared.cipher.tiling import Scheme
from veilvit_shared.protocol.backbones import DEFAULT_BACKBONE

Command = Callable[..., None]
Connect = Callable[[], AbstractContextManager[Owner]]


def _setting(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Settings", show_default=False)


_HomeFolder = Annotated[Path | None, _setting("Folder of keys (VEILVIT_HOME; ~/.veilvit).")]
_PHOTOS = "A folder or zip of class folders, or a CSV of file and label."

AsJson = Annotated[bool, _setting("Print the result as JSON.", "--json")]
Model = Annotated[str, typer.Argument(help="The model's name.")]
Photos = Annotated[Path, typer.Argument(help=_PHOTOS)]
MaybePhotos = Annotated[Path | None, typer.Argument(help=_PHOTOS)]
Name = Annotated[str, typer.Option(help="The model's name. The server sees it.")]
Epochs = Annotated[
    int | None, typer.Option(help="Passes over the photos.", show_default="by their number")
]
Recipe = Annotated[
    RecipeName | None,
    typer.Option(help="paper is the paper's own: SGD for 50 epochs.", show_default="default"),
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once it is queued.")]
KeepNearDuplicates = Annotated[
    bool | None,
    typer.Option("--keep-near-duplicates", help="Keep them in mosaic, though they leak together."),
]


def _connect(
    server: Annotated[
        str | None, _setting("Address (VEILVIT_SERVER; http://127.0.0.1:8420).")
    ] = None,
    token: Annotated[
        str | None, _setting("Owner token (VEILVIT_TOKEN, which `ps` can't see).")
    ] = None,
    home: _HomeFolder = None,
    ca_file: Annotated[
        Path | None, _setting("A private CA's certificate (VEILVIT_CA_FILE).")
    ] = None,
    allow_http: Annotated[
        bool | None,
        _setting("Allow plain HTTP beyond loopback (VEILVIT_ALLOW_HTTP).", "--allow-http"),
    ] = None,
) -> Connect:
    @contextmanager
    def connect() -> Iterator[Owner]:
        reporter = TerminalReporter()
        settings: dict[str, Any] = {"allow_http": allow_http, "ca_file": ca_file}
        with Owner(server, token, home, **settings, reporter=reporter) as owner, reporter:
            yield owner

    return connect


def _home(home: _HomeFolder = None) -> Home:
    return Home(Settings.read(home=home).home)


def _options(
    scheme: Annotated[
        Scheme | None,
        typer.Option(help="mosaic hides more; paper keeps accuracy.", show_default="mosaic"),
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(help="A timm ViT or Swin checkpoint.", show_default=DEFAULT_BACKBONE),
    ] = None,
    fixed_blocks: Annotated[
        int | None, typer.Option(help="N_bs, in paper only.", show_default="0")
    ] = None,
    fixed_pixels: Annotated[int | None, typer.Option(help="N_ps.", show_default="0")] = None,
    keep_near_duplicates: KeepNearDuplicates = None,
    patch_size: Annotated[
        int | None, typer.Option(help="`sweep` recommends one.", show_default="the backbone's")
    ] = None,
) -> dict[str, Any]:
    return {name: value for name, value in locals().items() if value is not None}


_GROUPS: dict[str, Callable[..., object]] = {
    "connect": _connect,
    "home": _home,
    "options": _options,
}


def with_groups(command: Command) -> Command:
    """Give a command the flags behind its parameters `connect`, `home` and `options`."""
    own = inspect.signature(command).parameters
    groups = {name: inspect.signature(_GROUPS[name]).parameters for name in own if name in _GROUPS}

    @functools.wraps(command)
    def grouped(**given: Any) -> None:
        built = {
            name: _GROUPS[name](**{f: given.pop(f) for f in fs}) for name, fs in groups.items()
        }
        command(**given, **built)

    flat = [parameter for name, parameter in own.items() if name not in groups]
    flat += [parameter for group in groups.values() for parameter in group.values()]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped


def parse_duration(text: str) -> timedelta:
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
    if not (found := re.fullmatch(r"(\d{1,7}) ?([smhdw])", text.strip())):
        raise typer.BadParameter("write it like 90m, 12h, 30d or 2w.")
    return timedelta(**{units[found[2]]: int(found[1])})
