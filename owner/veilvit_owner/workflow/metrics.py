"""How good a model's answers are, each figure with its 95% interval."""

import warnings
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.intervals import Measured, Z

_BINS, _RESAMPLES = 10, 500


@dataclass(frozen=True)
class ClassFigures:
    """A figure that these photos can't show is None."""

    photos: int
    recall: Measured | None
    precision: Measured | None
    specificity: Measured | None
    auc: Measured | None  # of this class against all the others


@dataclass(frozen=True)
class Figures:
    accuracy: Measured
    balanced_accuracy: Measured  # the mean of the classes' recalls
    auc: Measured | None  # the mean of the classes' own
    calibration_error: Measured  # the expected gap between confidence and accuracy
    by_class: dict[str, ClassFigures]


def figures(
    labels: NDArray[np.intp], confidences: NDArray[np.float32], classes: list[str]
) -> Figures:
    """`confidences` are (photos, classes)."""
    from sklearn import metrics  # slow to load

    answers = confidences.argmax(axis=1)
    with warnings.catch_warnings(action="ignore"):  # of a class for nearly every photo
        counts = metrics.multilabel_confusion_matrix(labels, answers, labels=range(len(classes)))
    by_class = {}
    for number, ((rejected, false_alarms), (missed, found)) in enumerate(counts.tolist()):
        own, others, auc = found + missed, rejected + false_alarms, None
        if own and others:
            auc = _with_interval(
                metrics.roc_auc_score(labels == number, confidences[:, number]), own, others
            )
        shares = ((found, own), (found, found + false_alarms), (rejected, others))
        recall, precision, specificity = (Measured.of(*s) if s[1] else None for s in shares)
        by_class[classes[number]] = ClassFigures(own, recall, precision, specificity, auc)
    aucs = [each.auc for each in by_class.values() if each.auc]
    return Figures(
        accuracy=Measured.of(int(np.sum(answers == labels)), len(labels)),
        balanced_accuracy=_mean([each.recall for each in by_class.values() if each.recall]),
        # The classes' AUCs rest on the same photos, so their errors don't cancel.
        auc=Measured(*np.mean(list(map(astuple, aucs)), axis=0).tolist()) if aucs else None,
        calibration_error=_calibration_error(confidences.max(axis=1), answers == labels),
        by_class=dict(sorted(by_class.items())),
    )


def _with_interval(auc: float, own: int, others: int) -> Measured:
    """Every true value that would give this one by chance, by Hanley and McNeil's variance."""
    true, rest = np.linspace(0, 1, 2001), (own + others) / 2 - 1
    variance = true * (1 - true) * (1 + rest * ((1 - true) / (2 - true) + true / (1 + true)))
    likely = [auc, *true[(true - auc) ** 2 <= Z**2 * variance / (own * others)]]
    return Measured(float(auc), float(min(likely)), float(max(likely)))


def _mean(parts: list[Measured]) -> Measured:
    """Their distances to each end add as independent errors do."""
    values, lows, highs = np.array([(each.value, each.low, each.high) for each in parts]).T
    below, above = (float(np.linalg.norm(ends - values)) / len(parts) for ends in (lows, highs))
    return Measured(mean := float(values.mean()), mean - below, mean + above)


def _calibration_error(confidence: NDArray[np.float32], right: NDArray[np.bool_]) -> Measured:
    """Over bins of confidence. The interval is a bootstrap's."""
    bins, gaps = np.minimum(confidence * _BINS, _BINS - 1).astype(int), right - confidence

    def error(photos: NDArray[np.intp]) -> float:
        return float(abs(np.bincount(bins[photos], gaps[photos])).sum() / len(photos))

    random, value = np.random.default_rng(0), error(np.arange(len(bins)))
    draws = [error(random.integers(len(bins), size=len(bins))) for _ in range(_RESAMPLES)]
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return Measured(value, min(low, value), max(high, value))
