"""Commands that need no server."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import TerminalReporter, print_table, say
from veilvit_owner.cli.flags import AsJson
from veilvit_owner.options import Options


def audit(
    options: dict[str, Any],
    photos: flags.Photos,
    full: Annotated[bool, typer.Option("--full", help="Attack more photos, for longer.")] = False,
    out: Annotated[Path, typer.Option(help="Folder for the report.")] = Path("veilvit-audit"),
    as_json: AsJson = False,
) -> None:
    """See what a determined server would get from your photos. Nothing is uploaded.

    Example: veilvit-owner audit photos/ --scheme paper
    """
    from veilvit_owner.audit import run
    from veilvit_owner.reports import audit_report

    out.mkdir(parents=True, exist_ok=True)  # a bad path must fail before the work, not after
    with TerminalReporter() as reporter:
        result = run.audit(photos, Options(**options), full=full, reporter=reporter)
    saved = audit_report.save_audit(result, out)
    if not as_json:
        print_table(audit_report.ATTACK_HEADER, audit_report.attack_rows(result))
        print(f"\n{result.verdict}")
    say(as_json, result.summary() | {"page": str(saved)}, f"See for yourself: {saved}")


def demo(
    photos: flags.MaybePhotos = None,
    out: Annotated[Path, typer.Option(help="Folder for the picture.")] = Path("veilvit-demo"),
    backbone: Annotated[str | None, typer.Option(help="A timm ViT or Swin checkpoint.")] = None,
    epochs: flags.Epochs = None,
    as_json: AsJson = False,
) -> None:
    """Run all three parties on this machine, in both schemes, on sample photos or your own.

    Example: veilvit-owner demo photos/
    """
    from veilvit_owner.cli.demo import run_demo

    with TerminalReporter() as reporter:
        result = run_demo(photos, out, backbone, epochs, reporter)
    if not as_json:
        rows = ((s, f"{e.accuracy:.3f}", e.images) for s, e in result.evaluations.items())
        print_table(("Scheme", "Test accuracy", "Photos"), rows)
    schemes = {str(scheme): dataclasses.asdict(e) for scheme, e in result.evaluations.items()}
    text = f"Photos beside what was sent: {result.picture}"
    say(as_json, {**schemes, "picture": str(result.picture)}, text)


def samples(out: Annotated[Path, typer.Argument(help="The folder to write.")]) -> None:
    """Write the demo's sample photos, to try the other commands on.

    Example: veilvit-owner samples photos
    """
    from veilvit_owner.cli.sample_photos import write_samples

    write_samples(out)
    say(False, None, f"Saved sample photos in {out}.")
