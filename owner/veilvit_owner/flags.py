"""Arguments and options that several of the owner's commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from veilvit_owner.options import Options
from veilvit_shared.backbones import DEFAULT_BACKBONE
from veilvit_shared.tiling import Scheme as SchemeName

_SETTINGS = "Settings"


def _setting(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=_SETTINGS, show_default=False)


Server = Annotated[str | None, _setting("Address (VEILVIT_SERVER; http://127.0.0.1:8420).")]
Token = Annotated[str | None, _setting("Owner token (VEILVIT_TOKEN, which `ps` can't see).")]
Home = Annotated[Path | None, _setting("Folder of keys (VEILVIT_HOME; ~/.veilvit).")]
AllowHttp = Annotated[
    bool | None, _setting("Allow plain HTTP beyond loopback (VEILVIT_ALLOW_HTTP).", "--allow-http")
]
AsJson = Annotated[bool, _setting("Print the result as JSON.", "--json")]

Model = Annotated[str, typer.Argument(help="The model's name.")]
Photos = Annotated[Path, typer.Argument(help="A folder of class folders.")]
MaybePhotos = Annotated[Path | None, typer.Argument(help="A folder of class folders.")]
Name = Annotated[str, typer.Option(help="The model's name. The server sees it.")]
Backbone = Annotated[
    str | None, typer.Option(help="A timm ViT checkpoint.", show_default=DEFAULT_BACKBONE)
]
Scheme = Annotated[
    SchemeName | None,
    typer.Option(help="mosaic hides more; paper keeps accuracy.", show_default="mosaic"),
]
Epochs = Annotated[
    int | None, typer.Option(help="Passes over the photos.", show_default="by their number")
]
FixedBlocks = Annotated[int | None, typer.Option(help="N_bs, in paper only.", show_default="0")]
FixedPixels = Annotated[int | None, typer.Option(help="N_ps.", show_default="0")]
KeepNearDuplicates = Annotated[
    bool | None,
    typer.Option("--keep-near-duplicates", help="Keep them in mosaic, though they leak together."),
]


def options(**given: Any) -> Options | None:
    """None if no flag was given, so that a model that is picked up keeps its own options."""
    chosen = {name: value for name, value in given.items() if value is not None}
    return Options(**chosen) if chosen else None
