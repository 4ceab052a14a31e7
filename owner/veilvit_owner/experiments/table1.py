"""Table 1 of Horio, Nishikawa and Kiya: accuracy against the number of fixed positions."""

from dataclasses import replace
from typing import Any

from veilvit_owner.experiments.findings import Accuracy, Findings, as_png, error_bars, new_plot
from veilvit_owner.experiments.inputs import Photos, conventional, seeded_keys
from veilvit_owner.experiments.runs import Runs, Trained
from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.options import Options
from veilvit_owner.workflow.recipes import paper_recipe, restricted_recipe
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import Recipe

_OURS = ("conventional_(moved)", "proposed_(fixed)")
_COLUMNS = ("blocks", "values", _OURS[0], "published_conventional", _OURS[1], "published_proposed")
_PUBLISHED_PLAIN = 0.9904
# By the shares of blocks and of values: the paper's conventional and proposed accuracies.
_PUBLISHED = {
    (0, 0): (0.9901, 0.9909),
    (0, 1): (0.9871, 0.9876),
    (0.25, 0.25): (0.9864, 0.9875),
    (0.5, 0.5): (0.9808, 0.9822),
    (1, 0): (0.9793, 0.9814),
    (1, 1): (0.8305, 0.8456),
}


def restricted(backbone: str, blocks: float = 0, values: float = 0) -> Options:
    """`paper` with these shares of the positions fixed."""
    options = Options(scheme="paper", backbone=backbone)
    if not options.geometry.has_positions:
        raise InputError("This experiment needs position rows.", "Choose a ViT as --backbone.")
    tiling = options.tiling()
    fixed = int(blocks * tiling.tiles), int(values * tiling.values)
    return replace(options, fixed_blocks=fixed[0], fixed_pixels=fixed[1])


def common_recipe(name: RecipeName, photos: Photos, epochs: int | None) -> Recipe:
    """One for all rows, so that only the keys differ."""
    return paper_recipe(epochs) if name == "paper" else restricted_recipe(len(photos.train), epochs)


def plain_model(runs: Runs, photos: Photos, backbone: str, recipe: Recipe) -> Trained:
    keys = conventional(seeded_keys(restricted(backbone), photos), 0, 0)
    return runs.train("plain", keys, recipe, photos)


def table1(
    runs: Runs, photos: Photos, backbone: str, recipe_name: RecipeName, epochs: int | None
) -> Findings:
    recipe = common_recipe(recipe_name, photos, epochs)

    def accuracy(model: Trained) -> Accuracy:
        return Accuracy.of(runs.right_answers(model, photos.test), len(photos.test))

    plain_one = plain_model(runs, photos, backbone, recipe)
    plain = accuracy(plain_one)
    rows: list[dict[str, Any]] = []
    for shares, published in _PUBLISHED.items():
        options = restricted(backbone, *shares)
        counts = (options.fixed_blocks, options.fixed_pixels)
        usual = runs.train(f"{counts} moved", conventional(plain_one.keys, *counts), recipe, photos)
        new = runs.train(f"{counts} fixed", seeded_keys(options, photos), recipe, photos)
        found = (*counts, accuracy(usual), published[0], accuracy(new), published[1])
        rows.append(dict(zip(_COLUMNS, found, strict=True)))
    notes = [
        f"Plain: {plain}; published: {_PUBLISHED_PLAIN}. Brackets hold 95% intervals.",
        f"Here: {backbone}, {photos}, {recipe.epochs} epochs of the {recipe_name} recipe, on "
        f"{runs.machine}. Published: vit_base_patch16_224, CIFAR-10 as 40,000, 10,000 "
        "and 10,000 photos, 50 epochs of the paper recipe.",
        "The conventional column counts the positions that move, and the proposed one those that "
        "are fixed, so both give the model the same mismatch.",
        *check_claims(plain, [row[_OURS[0]] for row in rows], [row[_OURS[1]] for row in rows]),
    ]
    return Findings("table1", rows, notes, _plot(plain, rows), {"plain": plain})


def check_claims(plain: Accuracy, usual: list[Accuracy], proposed: list[Accuracy]) -> list[str]:
    """Two figures differ only if their intervals don't meet."""
    first, *middle, last = proposed

    def level(one: Accuracy, other: Accuracy) -> bool:
        return not (one.is_below(other) or other.is_below(one))

    def fits(holds: bool) -> str:
        return "fits the intervals" if holds else "disagrees"

    others = [first, *middle]
    worst = "too close to tell"
    if all(map(last.is_below, others)):
        worst = "agrees"
    elif any(each.is_below(last) for each in others):
        worst = "disagrees"
    outside = any(each.is_below(last) or first.is_below(each) for each in middle)
    lost = sorted(100 * (plain.value - each.value) for each in middle)
    return [
        f"Nothing fixed is level with plain: {fits(level(first, plain))}.",
        f"Everything fixed is the worst: {worst}.",
        f"The other rows lie between: {fits(not outside)}.",
        f"The two columns move together: {fits(all(map(level, usual, proposed)))}.",
        f"The other rows lose {lost[0]:.1f} to {lost[-1]:.1f} points; published: 0.3 to 0.9.",
    ]


def _plot(plain: Accuracy, rows: list[dict[str, Any]]) -> bytes:
    figure, [axes] = new_plot()
    names = [f"{row['blocks']}, {row['values']}" for row in rows]
    for column, colour in zip(_OURS, ("C0", "C1"), strict=True):
        method = column.partition("_")[0]
        ours, published = ([row[c] for row in rows] for c in (column, f"published_{method}"))
        error_bars(axes, names, ours, color=colour, label=column.replace("_", " "))
        axes.plot(names, published, ":", color=colour, label=f"{method}, published")
    axes.axhline(plain.value, color="grey", label="plain")
    axes.set(xlabel="Blocks, values", ylabel="Test accuracy")
    axes.legend()
    return as_png(figure)
