"""Print the requirements of veilvit and of the named extras, for the Dockerfile."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())["project"]
extras = (project["optional-dependencies"][name] for name in sys.argv[1:])
print(*project["dependencies"], *(each for extra in extras for each in extra), sep="\n")
