"""The README's commands run, and every example in --help is one that its command takes."""

import json
import re
import shlex
import signal
from contextlib import ExitStack
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from parties import ROOT, TINY, Party, Server, write_photos
from veilvit_client.cli import app as client_app
from veilvit_owner.cli import app as owner_app
from veilvit_server.cli import app as server_app

# Added to what the README says, to save minutes.
QUICKER = {
    "audit": ["--json", "--scheme=paper", "--fixed-blocks=98", f"--backbone={TINY}"],
    "train": [f"--backbone={TINY}", "--epochs=1"],
    "report": ["--no-audit"],
    "ui": ["--no-browser"],
}


@pytest.mark.slow
def test_the_readmes_commands(tmp_path):
    section = (ROOT / "README.md").read_text().partition("## Use it on your photos")[2]
    lines = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines()
    write_photos(tmp_path / "photos", 4)
    next(write_photos(tmp_path / "new", 1, seed=1).glob("azure-7/*")).rename(
        tmp_path / "new-photo.jpg"
    )
    settings, outputs = {"home": "home"}, {}
    with ExitStack() as running:
        for command, *arguments in filter(
            None, (shlex.split(line, comments=True) for line in lines)
        ):
            if command == "export":
                file = re.fullmatch(r"VEILVIT_TOKEN=\$\(cat (.+)\)", " ".join(arguments))[1]
                settings["token"] = (tmp_path / file).read_text()
            elif command == "veilvit-server":
                assert arguments == ["serve"]
                settings["server"] = running.enter_context(Server(tmp_path).start()).url
            elif command != "make":  # this suite runs in what `make install` made
                party = Party(command.removeprefix("veilvit-"), tmp_path, **settings)
                with party.start(*arguments, *QUICKER.get(arguments[0], [])) as process:
                    if arguments[0] == "ui":
                        outputs["ui"] = process.stdout.readline()
                        process.send_signal(signal.SIGINT)
                    out, errors = process.communicate(timeout=600)
                assert process.returncode == 0, errors
                outputs.setdefault(arguments[0], out)
    assert outputs["predict"].split()[:2] == ["new-photo.jpg", "azure-7"]
    audit = json.loads(outputs["audit"])
    assert audit["neighbours_restored"] >= 0.95
    assert (audit["verdict"].partition(":")[0], len(audit["attacks"])) == ("Exposed", 6)
    assert (tmp_path / audit["page"]).stat().st_mode & 0o777 == 0o600
    assert "Nothing was sent" in outputs["train"]
    assert "http://127.0.0.1:" in outputs["ui"]
    assert "validation photos" in (tmp_path / "flowers-report.html").read_text()


def commands_of(app):
    commands = dict(typer.main.get_command(app).commands)
    for name in [name for name, command in commands.items() if hasattr(command, "commands")]:
        commands |= {f"{name} {inner}": each for inner, each in commands.pop(name).commands.items()}
    return commands


@pytest.mark.parametrize("app", [owner_app, client_app, server_app])
def test_every_command_has_an_example_with_real_flags(app):
    for name, command in commands_of(app).items():
        examples = re.findall(rf"Example: .*veilvit\S+ {name}\b(.*)", command.help)
        assert examples, name
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", " ".join(examples))) <= flags, name


@pytest.mark.parametrize("app", [owner_app, client_app, server_app])
def test_help_shows_no_python_and_version_is_the_packages(app):
    def shown(*arguments):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.output

    assert shown("--version") == f"veilvit {version('veilvit')}\n"
    for name in ("", *commands_of(app)):
        assert not re.search(r"[<>]\w|\[default|\bNone\b", shown(*name.split(), "--help")), name


def test_the_architecture_page_names_real_functions_and_tests():
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = re.findall(r"\[`([\w.]+)`\]\((\S+\.py)\)", page)
    assert len(named) > 30
    for name, path in named:
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b", (ROOT / "docs" / path).read_text()), name


def test_links_between_the_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}, (
                    anchor
                )
