"""One self-contained HTML page on a trained model. It is made locally, and holds plain photos."""

import io
from collections import Counter
from pathlib import Path

from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from veilvit_client import Client
from veilvit_owner.audit.run import Audit, audit_listed
from veilvit_owner.data.datasets import Photos
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.keystore.plan import parse_path
from veilvit_owner.keystore.records import Keys
from veilvit_owner.options import Options
from veilvit_owner.reports.audit_report import audit_section
from veilvit_owner.reports.pages import render
from veilvit_owner.workflow.evaluation import Answered, answer, count_uploaded
from veilvit_owner.workflow.owned import OwnedModel
from veilvit_owner.workflow.planning import as_labelled
from veilvit_shared.errors import InputError
from veilvit_shared.files import new_private_file, refuse_existing
from veilvit_shared.photos.pictures import SIDE, data_url
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.protocol.messages import EpochResult, ModelInfo, VersionInfo

_MARK = b"<title>veilvit report"
_MISTAKES_SHOWN = 24
_MATRIX_CLASSES = 30


def write_report(
    client: Client,
    model: ModelInfo,
    version: VersionInfo,
    owned: OwnedModel,
    source: Photos | None,
    out: Path,
    with_audit: bool,
) -> None:
    """An earlier report at `out` is replaced, and any other file is not."""
    home, reporter = owned.home, owned.reporter
    keys, plan = home.keys(model.name), home.plan(model.name)
    if not (out.is_file() and _MARK in out.read_bytes()[:2000]):
        refuse_existing(out)
    own = parse_path(plan.source)
    if source is None and not own.exists():
        raise InputError(f"The model's photos are no longer in {own}.", "Give their place.")
    dataset = owned.read(own if source is None else source)
    photos, photos_are = dataset.for_testing(), "test photos"
    if source is None:  # `train` accepted these photos, with a warning of any other class
        photos = [photo for photo in dataset.splits.get("test", []) if photo.label in keys.classes]
    if not photos:
        photos = as_labelled(photo for photo in plan.stated if photo.split == "validation")
        photos_are = "validation photos, which also chose the epoch and set the confidence"
    elif uploaded := count_uploaded(photos, home, model.name):
        photos_are = f"photos, of which {uploaded} were uploaded and so flatter it"
    with new_private_file(out, replace=True) as draft:
        answers, audit = answer(client, photos, reporter), None
        if with_audit:
            attacked = dataset.splits.get("train", photos)
            audit = audit_listed(attacked, Options.of(keys, plan), keys.cipher.tiling, reporter)
        draft.write_text(_page(model, version, keys, answers, photos_are, audit), "utf-8")


def _page(
    model: ModelInfo,
    version: VersionInfo,
    keys: Keys,
    answers: list[Answered],
    photos_are: str,
    audit: Audit | None,
) -> str:
    pairs = Counter((photo.label, prediction.label) for photo, prediction in answers)
    mistakes = [each for each in answers if each.photo.label != each.prediction.label]
    mistakes.sort(key=lambda each: -each.prediction.confidence)
    confused = Counter(label for a in mistakes for label in (a.photo.label, a.prediction.label))
    most_confused = sorted(keys.classes, key=lambda label: (-confused[label], label))
    is_its_job = model.state == "succeeded" and version == model.versions[-1]
    history = model.job.progress.history if model.job and is_its_job else []
    return render(
        "report.html",
        model=model,
        keys=keys,
        version=version,
        photos=len(answers),
        photos_are=photos_are,
        accuracy=1 - len(mistakes) / len(answers),
        confidence=sum(each.prediction.confidence for each in answers) / len(answers),
        curves=_curves(history) if history else None,
        classes=sorted(keys.classes),
        labelled=Counter(photo.label for photo, _ in answers),
        answered=Counter(prediction.label for _, prediction in answers),
        matrix_classes=sorted(most_confused[:_MATRIX_CLASSES]),
        pairs=pairs,
        mistake_count=len(mistakes),
        mistakes=[
            (photo, prediction, _picture(photo.path, keys))
            for photo, prediction in mistakes[:_MISTAKES_SHOWN]
        ],
        **(audit_section(audit) if audit else {"audit": None}),
    )


def _picture(path: Path, keys: Keys) -> str:
    return data_url(read_photo(photo_bytes(path), SIDE, keys.cipher.tiling), "JPEG")


def _curves(history: list[EpochResult]) -> Markup:
    figure = Figure((9, 2.8), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    epochs = [result.epoch for result in history]
    loss.plot(epochs, [result.train_loss for result in history], "o-", label="Training")
    loss.plot(epochs, [result.validation_loss for result in history], "o-", label="Validation")
    loss.legend(frameon=False)
    accuracy.plot(epochs, [result.validation_accuracy for result in history], "o-", color="C1")
    for axes, title in ((loss, "Loss"), (accuracy, "Validation accuracy")):
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.StringIO(), format="svg")
    return Markup(file.getvalue()[file.getvalue().index("<svg") :])  # it holds only numbers
