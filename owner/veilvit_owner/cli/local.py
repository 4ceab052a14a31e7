"""Commands that need no server."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import Output, Table
from veilvit_owner.cli.flags import Chosen, option
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter


def audit(
    options: Chosen,
    reporter: Reporter,
    photos: flags.Photos,
    full: Annotated[bool, option("Attack more photos, for longer.", None, "--full")] = False,
    out: Annotated[Path, option("Where to write the report.", "FOLDER")] = Path("veilvit-audit"),
) -> Output:
    """See what a determined server would get from your photos. Nothing is uploaded.

    Example: veilvit-owner audit photos/ --scheme paper
    """
    chosen = Options(**options)
    from veilvit_owner.audit import run
    from veilvit_owner.reports.audit_report import ATTACK_HEADER, attack_rows, next_step, save_audit

    out.mkdir(parents=True, exist_ok=True)  # a bad path must fail before the work, not after
    result = run.audit(photos, chosen, full=full, reporter=reporter)
    page, table = save_audit(result, out), Table(ATTACK_HEADER, list(attack_rows(result)))
    lines = [result.verdict, next_step(result), f"See for yourself: {page}"]
    return Output(result.summary() | {"page": str(page)}, lines, [table])


def demo(
    reporter: Reporter,
    photos: flags.MaybePhotos = None,
    out: Annotated[Path, option("Where to write a picture.", "FOLDER")] = Path("veilvit-demo"),
    backbone: Annotated[str | None, option("A timm ViT or Swin.")] = None,
    epochs: flags.Epochs = None,
) -> Output:
    """Try all three parties on this machine, on sample photos or your own.

    Example: veilvit-owner demo photos/
    """
    from veilvit_owner.cli.demo import run_demo

    evaluations = run_demo(photos, picture := out / "sent.png", backbone, epochs, reporter)
    rows = [(scheme, f"{e.accuracy:.3f}", e.images) for scheme, e in evaluations.items()]
    summary = {str(scheme): dataclasses.asdict(each) for scheme, each in evaluations.items()}
    table = Table(("Scheme", "Test accuracy", "Photos"), rows)
    text = f"Photos beside what was sent: {picture}"
    return Output({**summary, "picture": str(picture)}, text, [table])


def samples(out: Annotated[Path, typer.Argument(help="The folder to write.")]) -> Output:
    """Write the demo's sample photos, to try the other commands on.

    Example: veilvit-owner samples photos
    """
    from veilvit_owner.cli.demo import write_samples

    write_samples(out)
    return Output({"folder": str(out)}, f"Saved sample photos in {out}.")
