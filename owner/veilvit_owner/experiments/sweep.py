"""Accuracy, time and privacy for each patch size, after Akaya's thesis on Swin."""

import math
import statistics
import timeit
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from veilvit_owner.audit.attacks import QUICK
from veilvit_owner.audit.run import audit
from veilvit_owner.audit.scoring import FRAGMENTS
from veilvit_owner.experiments.findings import Findings, as_png, error_bars, new_plot
from veilvit_owner.experiments.inputs import Photos, seeded_keys
from veilvit_owner.experiments.runs import Runs, Trained
from veilvit_owner.options import Options
from veilvit_owner.workflow.recipes import choose_recipe, thesis_recipe
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.intervals import Measured
from veilvit_shared.protocol.backbones import SwinGeometry, VitGeometry

# Validation accuracy and hours, for Swin-B from scratch on ten Food-101 classes.
_THESIS = {
    2: (0.48, 24.0),
    3: (0.48, 13.7),
    4: (0.52, 7.6),
    5: (0.50, 6.5),
    6: (0.53, 5.8),
    7: (0.49, 4.9),
    8: (0.50, 3.0),
}
_AUDIT_NOISE = 0.02
_USUAL_SIZES = {SwinGeometry: tuple(_THESIS), VitGeometry: (12, 16, 24, 32)}


def sweep(
    runs: Runs,
    source: Path,
    photos: Photos,
    options: Options,
    sizes: Sequence[int] | None,
    epochs: int | None = None,
    from_scratch: bool = False,
    with_audit: bool = True,
) -> Findings:
    """`photos` were drawn from `source`, which the audit samples for itself."""
    sizes = sizes or _USUAL_SIZES[type(options.geometry)]
    each_size = {size: replace(options, patch_size=size) for size in sorted(set(sizes))}
    tilings = {_as_cut(each.tiling(photos.side)) for each in (options, *each_size.values())}
    rows = []
    for size, sized in each_size.items():
        keys = seeded_keys(sized, photos)
        usual = choose_recipe("default", keys, len(photos.train), epochs)
        recipe = thesis_recipe(epochs) if from_scratch else usual
        model = runs.train(f"patch size {size}", keys, recipe, photos, from_scratch=from_scratch)
        tiling, audited = keys.cipher.tiling, with_audit and len(tilings) > 1
        row: dict[str, Any] = {
            "patch_size": size,
            "sent": f"{tiling.grid} × {tiling.grid} tiles of {tiling.tile} px",
            "image_px": tiling.image_size,
            "tokens": (tiling.grid * tiling.tile // size) ** 2,
            "accuracy": Measured.of(runs.right_answers(model, photos.test), len(photos.test)),
            "training_seconds": round(model.seconds, 1),
            "query_ms": _query_ms(runs, model, photos),
            "neighbours_restored": _restored(runs, source, photos, sized) if audited else None,
        }
        if isinstance(options.geometry, SwinGeometry):
            row["thesis_accuracy"], row["thesis_hours"] = _THESIS.get(size, (None, None))
        rows.append(row)
    best = recommend(rows, len(photos.test))
    start = "from scratch, with the thesis's recipe" if from_scratch else "from pretrained weights"
    notes = [
        f"{options.backbone} in {options.scheme}, {start}: {photos}, {recipe.epochs} epochs, on "
        f"{runs.machine}. Brackets hold 95% intervals.",
        "Of the sizes that give away least, the quickest within a standard error of the most "
        f"accurate is {best}. Use it with: veilvit-owner train PHOTOS --backbone "
        f"{options.backbone} --scheme {options.scheme} --patch-size {best}",
    ]
    restored = [row["neighbours_restored"] for row in rows]
    if keys.cipher.warning:
        notes.append(keys.cipher.warning)
    elif None not in restored and min(restored) > FRAGMENTS:
        notes.append("At every size, a server can rebuild parts of these photos. Run the audit.")
    if not with_audit and len(tilings) > 1:
        notes.append("These sizes change what is sent, and none was audited.")
    if "thesis_hours" in rows[0]:
        notes.append("The thesis trained Swin-B from scratch, on plain photos of ten foods.")
    elif len({row["tokens"] for row in rows}) < len(rows):
        notes.append("A ViT's tokens are capped, so the smallest patches shrink the image instead.")
    name = f"sweep-{options.backbone}-{options.scheme}{'-scratch' * from_scratch}"
    return Findings(name, rows, notes, _plot(rows, best), {"recommended_patch_size": best})


def recommend(rows: list[dict[str, Any]], tested: int) -> int:
    """Privacy comes first, then accuracy, then speed."""
    restored = [row["neighbours_restored"] or 0 for row in rows]
    limit = max(FRAGMENTS, min(restored) + _AUDIT_NOISE)
    private = [row for row, share in zip(rows, restored, strict=True) if share <= limit]
    top = max(row["accuracy"].value for row in private)
    enough = top - math.sqrt(top * (1 - top) / tested)
    accurate = [row for row in private if row["accuracy"].value >= enough]
    return min(accurate, key=lambda row: row["query_ms"])["patch_size"]


def _as_cut(tiling: Tiling) -> Tiling:
    """A server recovers any pixel key, so only the rest of a tiling bears on privacy."""
    return tiling.model_copy(update={"patch": None})


def _restored(runs: Runs, source: Path, photos: Photos, options: Options) -> float:
    tiling = _as_cut(options.tiling(photos.side))

    def attack() -> float:
        runs.reporter.note(f"Auditing tiles of {tiling.tile} px")
        budget = QUICK._replace(targets=40, bursts=1)  # the same attacks, on fewer photos
        return audit(source, options, budget=budget, reporter=runs.reporter).neighbours_restored

    return round(runs.once(["audit", tiling, photos.train], attack), 3)


def _query_ms(runs: Runs, model: Trained, photos: Photos) -> float:
    """The median for a lone image, in torch."""
    with runs.examples(model.keys, photos.train[:1]) as examples:
        query = partial(model.network.logits, examples.tiles[np.arange(1)], runs.hardware)
    times = timeit.repeat(query, number=1, repeat=11)
    return round(1000 * statistics.median(times), 1)


def _plot(rows: list[dict[str, Any]], best: int) -> bytes:
    columns = ["training_seconds", "query_ms"]
    columns += ["neighbours_restored"] * (rows[0]["neighbours_restored"] is not None)
    figure, (first, *others) = new_plot(1 + len(columns))
    sizes = [row["patch_size"] for row in rows]
    error_bars(first, sizes, [row["accuracy"] for row in rows])
    for axes, column in zip(others, columns, strict=True):
        axes.plot(sizes, [row[column] for row in rows], marker="o")
        axes.set_ylim(bottom=0)
    for axes, column in zip((first, *others), ("accuracy", *columns), strict=True):
        axes.axvline(best, color="grey", linestyle=":")
        axes.set(xlabel="Patch size", xticks=sizes, title=column.replace("_", " ").capitalize())
    return as_png(figure)
