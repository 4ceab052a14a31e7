"""The code of the released commit, taken from git and run in processes of its own."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from parties import ROOT, Party

COMMIT = "eebd590"
_PARTS = ("client", "owner", "server", "shared")
# The release imports pi-heif, which is no longer installed. pillow-heif has the same interface.
_PI_HEIF = "from pillow_heif import register_heif_opener\n"


class Release:
    def __init__(self, folder):
        archive = subprocess.run(["git", "archive", COMMIT, *_PARTS], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"This test needs commit {COMMIT}: git fetch --unshallow"
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        (folder / "shared" / "pi_heif.py").write_text(_PI_HEIF)
        self._folder = folder

    def adopt(self, party):
        """Make a `Party` run the released code."""
        party.environment["PYTHONPATH"] = ":".join(str(self._folder / part) for part in _PARTS)
        where = [sys.executable, "-c", "import veilvit_shared; print(veilvit_shared.__file__)"]
        found = subprocess.check_output(where, env=party.environment, cwd=party.folder, text=True)
        assert Path(found).is_relative_to(self._folder)
        return party

    def party(self, *arguments, **settings):
        return self.adopt(Party(*arguments, **settings))

    def example(self, page, containing):
        """A Python example from the released manual."""
        text = subprocess.check_output(["git", "show", f"{COMMIT}:{page}"], cwd=ROOT, text=True)
        examples = [part.partition("```")[0] for part in text.split("```python\n")[1:]]
        [found] = [example for example in examples if containing in example]
        return found
