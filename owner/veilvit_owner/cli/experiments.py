"""Commands that run experiments on this machine. Run one again to pick it up."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import Output, Table
from veilvit_owner.cli.flags import option
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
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
_OTHERS = "Labelled photos of other classes. The default is the demo's samples."
_INNOCENTS = "How many independent models to train on PHOTOS, and as many on the others."
_SIZES = "The sizes to try. The default is 12,16,24,32 for a ViT, and 2 to 8 for a Swin."
_ALSO_WITH = "Also train on only so many photos, to plot the loss. Repeat it for more points."
_SCRATCH = "Start from random weights, with the recipe of Akaya's thesis."

Out = Annotated[Path, option("Where to keep results and unfinished runs.", "FOLDER")]
Backbone = Annotated[str, option("A timm backbone.")]
TrainPhotos = Annotated[int, option("The most photos to train on.", "N", min=8)]
TestPhotos = Annotated[int, option("The most photos to test on.", "N", min=1)]


def table1(
    reporter: Reporter,
    photos: flags.Photos,
    backbone: Backbone = _TINY,
    epochs: flags.Epochs = None,
    train_photos: TrainPhotos = 1000,
    test_photos: TestPhotos = 500,
    out: Out = _OUT,
    recipe: flags.Recipe = None,
    also_with: Annotated[list[int] | None, option(_ALSO_WITH, "N", min=8)] = None,
) -> Output:
    """Measure accuracy against the number of fixed positions, beside the paper's Table 1.

    Example: veilvit-owner reproduce table1 cifar10/ --also-with 250 --also-with 500
    """
    with _runs(photos, epochs, train_photos, test_photos, out, reporter) as (runs, drawn):
        from veilvit_owner.experiments.table1 import table1

        return _saved(
            table1(runs, drawn, backbone, recipe or "default", epochs, also_with or ()), out
        )


def figure4(image: Annotated[Path, typer.Argument(help="One photo.")], out: Out = _OUT) -> Output:
    """Draw one photo under each of the paper's encryptions, and under mosaic.

    Example: veilvit-owner reproduce figure4 cat.jpg
    """
    from veilvit_owner.experiments.figure4 import figure4

    return _saved(figure4(image), out)


def adversarial(
    reporter: Reporter,
    photos: flags.Photos,
    backbone: Backbone = _TINY,
    epochs: flags.Epochs = None,
    steps: Annotated[int, option("Steps of the attack.", "N", min=1, max=1000)] = 10,
    train_photos: TrainPhotos = 1000,
    test_photos: Annotated[int, option("The most photos to attack.", "N", min=1, max=2000)] = 100,
    out: Out = _OUT,
    recipe: flags.Recipe = None,
) -> Output:
    """Measure accuracy under adversarial examples (PGD at 8/255), for each kind of key.

    Example: veilvit-owner reproduce adversarial cifar10/ --epochs 3
    """
    from veilvit_owner.experiments.adversarial import adversarial

    with _runs(photos, epochs, train_photos, test_photos, out, reporter) as (runs, drawn):
        return _saved(adversarial(runs, drawn, backbone, recipe or "default", epochs, steps), out)


def watermark(
    reporter: Reporter,
    photos: flags.Photos,
    other_photos: Annotated[Path | None, option(_OTHERS, "PHOTOS")] = None,
    vit: Annotated[str, option("The ViT, which is tried in both schemes.", "BACKBONE")] = _TINY,
    only_vit: Annotated[bool, option("Skip Swin and ResNet.", None, "--only-vit")] = False,
    innocents: Annotated[int, option(_INNOCENTS, "N", min=1, max=100)] = 5,
    epochs: flags.Epochs = None,
    train_photos: Annotated[int, option("The most photos, for all models.", "N", min=8)] = 1400,
    test_photos: TestPhotos = 200,
    out: Out = _OUT,
) -> Output:
    """Try the watermark on stolen and innocent models, and see what removing it costs.

    Example: veilvit-owner reproduce watermark flowers/ --other-photos cifar10/
    """
    models = [Options(backbone=vit, scheme=scheme) for scheme in SCHEMES]
    models += [] if only_vit else [Options(backbone="swin_tiny_patch4_window7_224")]
    with _runs(photos, epochs, train_photos, test_photos, out, reporter) as (runs, drawn):
        from veilvit_owner.cli.demo import write_samples
        from veilvit_owner.experiments.inputs import draw_photos
        from veilvit_owner.experiments.watermarks import watermarks

        if other_photos is None and not (out / "samples").exists():
            write_samples(out / "samples")
        other = draw_photos(other_photos or out / "samples", train_photos, test_photos, reporter)
        return _saved(watermarks(runs, drawn, other, models, innocents, epochs, not only_vit), out)


def sweep(
    reporter: Reporter,
    photos: flags.Photos,
    backbone: Backbone = DEFAULT_BACKBONE,
    patch_sizes: Annotated[str | None, option(_SIZES, "N,N,...")] = None,
    scheme: Annotated[Scheme, option("Either mosaic or paper.")] = "mosaic",
    from_scratch: Annotated[bool, option(_SCRATCH, None, "--from-scratch")] = False,
    audit: Annotated[bool, option("Whether to audit each size that changes what is sent.")] = True,
    epochs: flags.Epochs = None,
    train_photos: TrainPhotos = 1000,
    test_photos: TestPhotos = 500,
    out: Out = _OUT,
) -> Output:
    """Compare patch sizes on your photos, and recommend one. Nothing is uploaded.

    Example: veilvit-owner sweep photos/ --backbone swin_tiny_patch4_window7_224 --patch-sizes 4,6,8
    """
    options = Options(scheme=scheme, backbone=backbone)
    if patch_sizes is not None and not re.fullmatch(r"[\s,]*([0-9]{1,4}\b[\s,]*)+", patch_sizes):
        raise InputError(f"--patch-sizes can't be {patch_sizes!r}.", "Write it like 12,16,24,32.")
    sizes = [int(size) for size in re.findall("[0-9]+", patch_sizes or "")]
    with _runs(photos, epochs, train_photos, test_photos, out, reporter) as (runs, drawn):
        from veilvit_owner.experiments.sweep import sweep

        return _saved(sweep(runs, photos, drawn, options, sizes, epochs, from_scratch, audit), out)


REPRODUCE = (table1, figure4, adversarial, watermark)


@contextmanager
def _runs(
    source: Path, epochs: int | None, train: int, test: int, out: Path, reporter: Reporter
) -> Iterator[tuple["Runs", "Photos"]]:
    check_training(epochs)
    from veilvit_owner.experiments.inputs import draw_photos
    from veilvit_owner.experiments.runs import Runs

    photos = draw_photos(source, train, test, reporter)
    try:
        yield Runs(out, reporter), photos
    except KeyboardInterrupt:
        reporter.note("Interrupted. Run the same command again to pick it up.")
        raise


def _saved(findings: "Findings", out: Path) -> Output:
    files = [str(path) for path in findings.save(out)]
    lines = [*findings.notes, f"Saved {', '.join(files)}"]
    table = Table(findings.header, findings.cells)
    return Output(findings.summary() | {"files": files}, lines, [table])
