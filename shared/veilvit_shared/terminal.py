"""What the three commands share: errors without tracebacks, and text that stays text."""

import gc
import importlib
import io
import os
import sys
import unicodedata
import warnings
from types import ModuleType

from veilvit_shared.errors import VeilvitError

_EXAMPLES = 3
_OWN_EXTRAS = {"art": "experiments"}
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name or a server can't drive the terminal."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in _UNPRINTABLE or char in _DIRECTION_CONTROLS
        else char
        for char in text
    )


def abridged(texts: list[str]) -> list[str]:
    """Three examples of a message that repeats, and a count of the rest."""
    rest = len(texts) - _EXAMPLES
    return [*texts[:_EXAMPLES], f"And {rest:,} more like these."] if rest > 0 else texts


def run_command(party: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size")  # such a photo is refused in our own words
    try:
        _load_quickly(f"veilvit_{party}.cli").app(prog_name=f"veilvit-{party}")
    except VeilvitError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except ModuleNotFoundError as error:
        if error.name in sys.stdlib_module_names:
            sys.exit(
                f"Error: veilvit-{party} needs {error.name}, which this system's Python lacks. "
                "On Windows, run it in WSL or in Docker."
            )
        extra = _OWN_EXTRAS.get(str(error.name).partition(".")[0], party)
        sys.exit(
            f"Error: veilvit-{party} needs {error.name}, which is not installed. "
            f'Install the extra, in a clone of veilvit: pip install ".[{extra}]"'
        )
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        cause = printable(f"{place}{error.strerror or error}")
        sys.exit(f"Error: {cause}. Check the path, its permissions and the free space.")


def _load_quickly(module: str) -> ModuleType:
    """Starting up is most of the time that one query takes."""
    sys.modules["httpx._main"] = None  # type: ignore[assignment]  # httpx's own command line
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
