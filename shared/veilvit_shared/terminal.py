"""What the three commands share: errors without tracebacks, and text that stays text."""

import importlib
import sys
import unicodedata

from veilvit_shared.errors import VeilvitError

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


def run_command(party: str) -> None:
    try:
        importlib.import_module(f"veilvit_{party}.cli").app(prog_name=f"veilvit-{party}")
    except VeilvitError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: veilvit-{party} needs {error.name}, which is not installed. "
            f'Install the extra, in a clone of veilvit: pip install ".[{party}]"'
        )
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        cause = printable(f"{place}{error.strerror or error}")
        sys.exit(f"Error: {cause}. Check the path, its permissions and the free space.")
