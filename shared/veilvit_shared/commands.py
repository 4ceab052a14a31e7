"""The frame of the three commands: `--version`, and help in plain words."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

Run = TypeVar("Run", bound=Callable[..., Any])


class _PlainHelp:
    """typer's own help shows Python types, such as <bool>, and has no groups without them."""

    def format_help(self: Any, context: Any, formatter: Any) -> None:
        shown = [each for each in self.get_params(context) if not getattr(each, "hidden", False)]
        commands = getattr(self, "commands", {})
        arguments = [_spelled(each) for each in shown if isinstance(each, TyperArgument)]
        usage = " ".join(["COMMAND"] if commands else arguments)
        formatter.write_usage(context.command_path, f"[OPTIONS] {usage}")
        self.format_help_text(context, formatter)
        sections = defaultdict(list)
        for name, command in commands.items():
            summary = inspect.cleandoc(command.help).partition("\n")[0]
            sections[command.rich_help_panel or "Commands"].append((name, summary))
        for each in shown:
            usual = "Arguments" if isinstance(each, TyperArgument) else "Options"
            title = getattr(each, "rich_help_panel", None) or usual
            sections[title].append((_spelled(each), _explained(each)))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


class _Command(_PlainHelp, TyperCommand):
    pass


class _Group(_PlainHelp, TyperGroup):
    pass


class App(typer.Typer):
    def __init__(self, about: str) -> None:
        quiet: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False}
        super().__init__(cls=_Group, help=about, no_args_is_help=True, **quiet)
        self.callback(invoke_without_command=True)(_top_options)

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Run], Run]:
        return super().command(name, cls=_Command, **settings)


def _top_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"veilvit {metadata.version('veilvit')}")
        raise typer.Exit


def _spelled(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if not isinstance(parameter, TyperArgument):
        names = ", ".join(parameter.opts + parameter.secondary_opts)
        return names if parameter.is_flag else f"{names} {value}"
    return (value if parameter.required else f"[{value}]") + "..." * (parameter.nargs != 1)


def _explained(parameter: Any) -> str:
    if not isinstance(parameter, TyperArgument) and parameter.required:
        return f"{parameter.help} Required."
    plain = parameter.default is None or getattr(parameter, "is_flag", False)
    return parameter.help if plain else f"{parameter.help} The default is {parameter.default}."
