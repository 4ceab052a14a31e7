"""One self-contained HTML page on a trained model. It is made locally, and holds plain photos."""

import io
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from veilvit_client import Client
from veilvit_owner.data.datasets import Photos
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.keystore.records import Keys
from veilvit_owner.options import Options
from veilvit_owner.reports.pages import render
from veilvit_owner.workflow.evaluation import Answered, Answers, Tested, answer, photos_to_test
from veilvit_owner.workflow.owned import OwnedModel
from veilvit_shared.files import new_private_file, refuse_existing
from veilvit_shared.photos.pictures import SIDE, data_url
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.protocol.messages import ModelInfo, Progress, VersionInfo

_MARK = b"<title>veilvit report"
_MISTAKES_SHOWN, _CONFUSIONS_SHOWN = 12, 20
_MATRIX_CLASSES = 12  # more would be too wide to read
_MISLABELLED = 0.05  # the confidence in a photo's own label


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
    tested = photos_to_test(owned, source)
    with new_private_file(out, replace=True) as draft:
        answers = answer(client, tested.photos, reporter, tested.uploaded)
        section: dict[str, Any] = {"audit": None}
        if with_audit:
            from veilvit_owner.audit.run import audit_listed  # torch is slow to load
            from veilvit_owner.reports.audit_report import audit_section

            attacked = tested.dataset.splits.get("train", tested.photos)
            audit = audit_listed(attacked, Options.of(keys, plan), keys.cipher.tiling, reporter)
            section = audit_section(audit)
        draft.write_text(_page(model, version, keys, tested, answers, section), "utf-8")


def _page(
    model: ModelInfo,
    version: VersionInfo,
    keys: Keys,
    tested: Tested,
    answers: Answers,
    audit_section: dict[str, Any],
) -> str:
    pairs = Counter((each.photo.label, each.label) for each in answers.answered)
    mistakes = [each for each in answers.answered if each.photo.label != each.label]
    mistakes.sort(key=lambda each: each.in_its_own_label)
    suspect: list[Answered] = []
    others: list[Answered] = []
    for each in mistakes:
        mislabelled = each.in_its_own_label < _MISLABELLED and each.familiar is not False
        (suspect if mislabelled else others).append(each)

    def pictured(shown: list[Answered]) -> list[tuple[Answered, str]]:
        return [(each, _picture(each.photo.path, keys)) for each in shown[:_MISTAKES_SHOWN]]

    return render(
        "report.html",
        model=model,
        keys=keys,
        version=version,
        tested=tested,
        evaluation=answers.evaluation,
        left_out=answers.left_out,
        confidence=fmean(each.confidence for each in answers.answered),
        curves=_curves(version.progress) if version.progress.history else None,
        matrix_classes=sorted(keys.classes) if len(keys.classes) <= _MATRIX_CLASSES else [],
        pairs=pairs,
        confusions=[(p, n) for p, n in pairs.most_common() if p[0] != p[1]][:_CONFUSIONS_SHOWN],
        suspect=(len(suspect), pictured(suspect)),
        mistakes=(len(others), pictured(others)),
        **audit_section,
    )


def _picture(path: Path, keys: Keys) -> str:
    return data_url(read_photo(photo_bytes(path), SIDE, keys.cipher.tiling), "JPEG")


def _curves(progress: Progress) -> list[Markup]:
    """Two pictures, which a narrow page can set one above the other."""
    figures = [Figure((4.4, 2.8), layout="constrained") for _ in range(2)]
    history = progress.history
    loss, accuracy = (figure.subplots() for figure in figures)
    epochs = [result.epoch for result in history]
    loss.plot(epochs, [result.train_loss for result in history], "o-", label="Training")
    loss.plot(epochs, [result.validation_loss for result in history], "o-", label="Validation")
    accuracy.plot(epochs, [result.validation_accuracy for result in history], "o-", color="C1")
    for axes, title in ((loss, "Loss"), (accuracy, "Validation accuracy")):
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        if progress.kept_epoch is not None:
            axes.axvline(progress.kept_epoch, color="grey", linestyle=":", label="Kept")
    loss.legend(frameon=False)
    return [_as_svg(figure) for figure in figures]


def _as_svg(figure: Figure) -> Markup:
    figure.savefig(file := io.StringIO(), format="svg")
    return Markup(file.getvalue()[file.getvalue().index("<svg") :])  # it holds only numbers
