"""Table 1 of Horio, Nishikawa and Kiya: accuracy against the number of fixed positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from veilvit_owner.experiments.findings import Findings, as_png, error_bars, new_plot
from veilvit_owner.experiments.inputs import Photos, conventional, seeded_keys
from veilvit_owner.experiments.runs import Runs, Trained
from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.options import Options
from veilvit_owner.workflow.recipes import name_of, paper_recipe, restricted_recipe
from veilvit_shared.errors import InputError
from veilvit_shared.intervals import Measured
from veilvit_shared.protocol.messages import Recipe

_OURS = ("conventional_(moved)", "proposed_(fixed)")
_COLUMNS = ("blocks", "values", _OURS[0], "published_conventional", _OURS[1], "published_proposed")
_PUBLISHED_PLAIN, _PUBLISHED_PHOTOS = 0.9904, 40_000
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


def spell_recipe(recipe: Recipe) -> str:
    epochs = "as many epochs as help" if recipe.patience else f"{recipe.epochs} epochs"
    return f"{epochs} of the {name_of(recipe)} recipe"


def plain_model(runs: Runs, photos: Photos, backbone: str, recipe: Recipe) -> Trained:
    keys = conventional(seeded_keys(restricted(backbone), photos), 0, 0)
    return runs.train("plain", keys, recipe, photos)


def table1(
    runs: Runs,
    photos: Photos,
    backbone: str,
    recipe_name: RecipeName,
    epochs: int | None,
    sizes: Sequence[int] = (),
) -> Findings:
    """The proposed column is also trained on the first `sizes` of the photos, for the picture."""
    recipe = common_recipe(recipe_name, photos, epochs)

    def accuracy(model: Trained) -> Measured:
        return Measured.of(runs.right_answers(model, photos.test), len(photos.test))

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
    losses = {len(photos.train): [plain.value - row[_OURS[1]].value for row in rows]}
    for size in sizes:
        fewer = photos._replace(train=photos.train[:size])
        own = common_recipe(recipe_name, fewer, epochs)
        # With nothing fixed, the first row is plain.
        keyed = (seeded_keys(restricted(backbone, *shares), photos) for shares in _PUBLISHED)
        scores = [accuracy(runs.train(f"{size} photos", keys, own, fewer)).value for keys in keyed]
        losses.setdefault(len(fewer.train), [scores[0] - score for score in scores])
    notes = [
        f"Plain: {plain}; published: {_PUBLISHED_PLAIN}. Brackets hold 95% intervals.",
        f"Here: {backbone}, {photos}, {spell_recipe(recipe)}, on "
        f"{runs.machine}. Published: vit_base_patch16_224, CIFAR-10 as 40,000, 10,000 "
        "and 10,000 photos, 50 epochs of the paper recipe.",
        "The conventional column counts the positions that move, and the proposed one those that "
        "are fixed, so both give the model the same mismatch.",
        *check_claims(plain, [row[_OURS[0]] for row in rows], [row[_OURS[1]] for row in rows]),
    ]
    return Findings(
        "table1", rows, notes, _plot(plain, rows, losses), {"plain": plain, "losses": losses}
    )


def check_claims(plain: Measured, usual: list[Measured], proposed: list[Measured]) -> list[str]:
    """Two figures differ only if their intervals don't meet."""
    first, *middle, last = proposed

    def level(one: Measured, other: Measured) -> bool:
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


def _plot(plain: Measured, rows: list[dict[str, Any]], losses: dict[int, list[float]]) -> bytes:
    figure, [axes, by_size] = new_plot(2)
    figure.set_figwidth(12)
    names = [f"{row['blocks']}, {row['values']}" for row in rows]
    for column, colour in zip(_OURS, ("C0", "C1"), strict=True):
        method = column.partition("_")[0]
        ours, published = ([row[c] for row in rows] for c in (column, f"published_{method}"))
        error_bars(axes, names, ours, color=colour, label=column.replace("_", " "))
        axes.plot(names, published, ":", color=colour, label=f"{method}, published")
    axes.axhline(plain.value, color="grey", label="plain")
    axes.set(xlabel="Blocks, values", ylabel="Test accuracy")
    axes.legend()
    for number, (name, row) in enumerate(zip(names, rows, strict=True)):
        points = [(size, 100 * lost[number]) for size, lost in sorted(losses.items())]
        [line] = by_size.plot(*zip(*points, strict=True), "o-", label=name)
        theirs = 100 * (_PUBLISHED_PLAIN - row["published_proposed"])
        by_size.plot(_PUBLISHED_PHOTOS, theirs, "*", color=line.get_color())
    by_size.set(xscale="log", xlabel="Training photos (stars: published)", ylabel="Points lost")
    by_size.legend()
    return as_png(figure)
