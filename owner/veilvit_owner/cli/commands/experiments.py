"""Commands that run experiments on this machine. Run one again to pick it up."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import TerminalReporter, print_table, say
from veilvit_owner.cli.flags import AsJson
from veilvit_owner.options import Options
from veilvit_owner.workflow.recipes import check_training
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.tiling import Scheme
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.backbones import DEFAULT_BACKBONE

if TYPE_CHECKING:
    from veilvit_owner.experiments.findings import Findings
    from veilvit_owner.experiments.inputs import Photos
    from veilvit_owner.experiments.runs import Runs

_OUT = Path("veilvit-experiments")
_TINY = "vit_tiny_patch16_224"

Out = Annotated[Path, typer.Option(help="Folder for the results, and for picking a run up.")]
Backbone = Annotated[str, typer.Option(help="A timm checkpoint.")]
TrainPhotos = Annotated[int, typer.Option(min=8, help="The most photos to train on.")]
TestPhotos = Annotated[int, typer.Option(min=1, help="The most photos to test on.")]


def table1(
    photos: flags.Photos,
    backbone: Backbone = _TINY,
    recipe: flags.Recipe = None,
    epochs: flags.Epochs = None,
    train_photos: TrainPhotos = 1000,
    test_photos: TestPhotos = 500,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """Plain, conventional and proposed accuracy for each restriction, beside the paper's.

    Example: veilvit-owner reproduce table1 cifar10/ --epochs 3
    """
    with _runs(photos, epochs, train_photos, test_photos, out) as (runs, drawn):
        from veilvit_owner.experiments.table1 import table1

        findings = table1(runs, drawn, backbone, recipe or "default", epochs)
    _show(findings, out, as_json)


def figure4(
    image: Annotated[Path, typer.Argument(help="One photo.")],
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """One photo under each of the paper's encryptions, and under mosaic.

    Example: veilvit-owner reproduce figure4 cat.jpg
    """
    from veilvit_owner.experiments.figure4 import figure4

    _show(figure4(image), out, as_json)


def adversarial(
    photos: flags.Photos,
    backbone: Backbone = _TINY,
    recipe: flags.Recipe = None,
    epochs: flags.Epochs = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Steps of PGD.")] = 10,
    train_photos: TrainPhotos = 1000,
    test_photos: Annotated[
        int, typer.Option(min=1, max=2000, help="The most photos to attack.")
    ] = 100,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """Accuracy under PGD at 8/255, against the number of fixed positions and for mosaic.

    Example: veilvit-owner reproduce adversarial cifar10/ --epochs 3
    """
    with _runs(photos, epochs, train_photos, test_photos, out) as (runs, drawn):
        from veilvit_owner.experiments.adversarial import adversarial

        findings = adversarial(runs, drawn, backbone, recipe or "default", epochs, steps)
    _show(findings, out, as_json)


def watermark(
    photos: flags.Photos,
    other_photos: Annotated[
        Path | None, typer.Option(help="Other classes.", show_default="the demo's sample photos")
    ] = None,
    vit: Annotated[str, typer.Option(help="The ViT, which is tried in both schemes.")] = _TINY,
    only_vit: Annotated[bool, typer.Option("--only-vit", help="Skip Swin and ResNet.")] = False,
    innocents: Annotated[
        int, typer.Option(min=1, max=100, help="Fine-tunes on PHOTOS, and on the others.")
    ] = 5,
    epochs: flags.Epochs = None,
    train_photos: Annotated[int, typer.Option(min=8, help="The most, for all models.")] = 1400,
    test_photos: TestPhotos = 200,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """The watermark on stolen and innocent models, and what removing it costs.

    Example: veilvit-owner reproduce watermark flowers/ --other-photos cifar10/
    """
    models = [Options(backbone=vit, scheme=scheme) for scheme in SCHEMES]
    models += [] if only_vit else [Options(backbone="swin_tiny_patch4_window7_224")]
    with _runs(photos, epochs, train_photos, test_photos, out) as (runs, drawn):
        from veilvit_owner.cli.sample_photos import write_samples
        from veilvit_owner.experiments.inputs import draw_photos
        from veilvit_owner.experiments.watermarks import watermarks

        if other_photos is None and not (out / "samples").exists():
            write_samples(out / "samples")
        other = draw_photos(
            other_photos or out / "samples", train_photos, test_photos, runs.reporter
        )
        findings = watermarks(runs, drawn, other, models, innocents, epochs, not only_vit)
    _show(findings, out, as_json)


def sweep(
    photos: flags.Photos,
    backbone: Backbone = DEFAULT_BACKBONE,
    patch_sizes: Annotated[
        str | None,
        typer.Option(help="With commas.", show_default="2 to 8 for a Swin; 12,16,24,32 for a ViT"),
    ] = None,
    scheme: Annotated[Scheme, typer.Option(help="As in train.")] = "mosaic",
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="With the thesis's recipe and augmentation.")
    ] = False,
    audit: Annotated[bool, typer.Option(help="Audit each size that changes what is sent.")] = True,
    epochs: flags.Epochs = None,
    train_photos: TrainPhotos = 1000,
    test_photos: TestPhotos = 500,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """Compare patch sizes on your photos, and get one to pass to train. Nothing is uploaded.

    Example: veilvit-owner sweep photos/ --backbone swin_tiny_patch4_window7_224 --patch-sizes 4,6,8
    """
    options = Options(scheme=scheme, backbone=backbone)
    if patch_sizes is not None and not re.fullmatch(r"[\s,]*([0-9]{1,4}\b[\s,]*)+", patch_sizes):
        raise InputError(f"--patch-sizes can't be {patch_sizes!r}.", "Write it like 12,16,24,32.")
    with _runs(photos, epochs, train_photos, test_photos, out) as (runs, drawn):
        from veilvit_owner.experiments.sweep import sweep

        sizes = [int(size) for size in re.findall("[0-9]+", patch_sizes or "")]
        how = {"from_scratch": from_scratch, "with_audit": audit}
        findings = sweep(runs, photos, drawn, options, sizes, epochs=epochs, **how)
    _show(findings, out, as_json)


@contextmanager
def _runs(
    source: Path, epochs: int | None, train: int, test: int, out: Path
) -> Iterator[tuple["Runs", "Photos"]]:
    check_training(epochs)
    from veilvit_owner.experiments.inputs import draw_photos
    from veilvit_owner.experiments.runs import Runs

    with TerminalReporter() as reporter:
        photos = draw_photos(source, train, test, reporter)
        try:
            yield Runs(out, reporter), photos
        except KeyboardInterrupt:
            reporter.note("Interrupted. Run the same command again to pick it up.")
            raise


def _show(findings: "Findings", out: Path, as_json: bool) -> None:
    files = [str(path) for path in findings.save(out)]
    if not as_json:
        print_table(findings.header, findings.cells)
        print("", *findings.notes, sep="\n")
    say(as_json, findings.summary() | {"files": files}, f"Saved {', '.join(files)}")
