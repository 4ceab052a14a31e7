"""Whether fixed positions blunt adversarial examples, which the paper expects but did not test."""

import functools
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.experiments.findings import Findings, as_png, error_bars, new_plot
from veilvit_owner.experiments.inputs import Photos, seeded_keys
from veilvit_owner.experiments.runs import Runs, Trained
from veilvit_owner.experiments.table1 import common_recipe, plain_model, restricted, spell_recipe
from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.options import Options
from veilvit_shared.cipher.tiling import Pixels, Tiling, turn
from veilvit_shared.intervals import Measured
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.nn.network import scale
from veilvit_shared.photos.reading import read_for
from veilvit_shared.training.examples import Examples

LEVELS = 8  # of 255
_FIXED_SHARES = (0, 0.25, 0.5, 1)
_ATTACKS = ("plain_model", "guessed_key", "true_key")


class ThroughCipher(nn.Module):
    """From (images, 3, rows, columns), in levels, to logits, by way of the real cipher.

    Gradients follow each sent value back to its pixel. They pass over rounding, tint and grain.
    """

    def __init__(self, model: Trained) -> None:
        super().__init__()
        self.network, self._cipher = model.network.requires_grad_(False), model.keys.cipher

    def forward(self, images: Tensor) -> Tensor:
        cipher, size = self._cipher, self._cipher.tiling.image_size
        pixels = functional.interpolate(images, size, mode="bilinear", antialias=True)
        pixels = pixels.permute(0, 2, 3, 1)
        tiles, choices = cipher.unkeyed_tiles(pixels.detach().round().byte().cpu().numpy())
        numbers = np.arange(3 * size**2).reshape(1, size, size, 3)
        origins = turn(cipher.tiling.cut_any(numbers)[0][choices.places], choices.turns)
        sent, sources = (
            torch.tensor(each, device=images.device).flatten(2)[..., cipher.value_order]
            for each in (tiles, origins)
        )
        moved = pixels.flatten(1).gather(1, sources.flatten(1).long()).view(sent.shape)
        return self.network(scale(sent + moved - moved.detach()))


def craft(model: Trained, photos: Pixels, labels: NDArray[np.int64], steps: int) -> Pixels:
    """Untargeted PGD, from the photo itself, with steps that can cross the allowed range."""
    images = photos.transpose(0, 3, 1, 2).astype(np.float32)
    classifier = PyTorchClassifier(
        ThroughCipher(model),
        nn.CrossEntropyLoss(),
        input_shape=images.shape[1:],
        nb_classes=model.keys.network.classes,
        clip_values=(0, 255),
        device_type="gpu" if choose_hardware().is_gpu else "cpu",
    )
    size = min(2.5 * LEVELS / steps, LEVELS)
    attack = ProjectedGradientDescentPyTorch(
        classifier, eps=LEVELS, eps_step=size, max_iter=steps, batch_size=4, verbose=False
    )
    wanted = np.eye(model.keys.network.classes, dtype=np.float32)[labels]
    return attack.generate(images, wanted).round().astype(np.uint8).transpose(0, 2, 3, 1)


def adversarial(
    runs: Runs,
    photos: Photos,
    backbone: str,
    recipe_name: RecipeName,
    epochs: int | None,
    steps: int,
) -> Findings:
    recipe = common_recipe(recipe_name, photos, epochs)
    plain = plain_model(runs, photos, backbone, recipe)
    labels = np.array(plain.keys.labels(photo.label for photo in photos.test))

    @functools.lru_cache(1)
    def clean(tiling: Tiling) -> Pixels:
        return np.stack([read_for(tiling, photo_bytes(photo.path)) for photo in photos.test])

    @functools.lru_cache(1)
    def crafted_on_plain(tiling: Tiling) -> Pixels:
        return craft(plain, clean(tiling), labels, steps)

    def accuracy(victim: Trained, source: Trained | None) -> Measured:
        tiling = victim.keys.cipher.tiling

        def count() -> int:
            if source is None:
                signs = np.random.default_rng(0).integers(0, 2, clean(tiling).shape, np.int16)
                shown = (clean(tiling) + LEVELS * (2 * signs - 1)).clip(0, 255).astype(np.uint8)
            elif source is plain:
                shown = crafted_on_plain(tiling)
            else:
                shown = craft(source, clean(tiling), labels, steps)
            sent = victim.keys.cipher.encrypt(shown)
            return runs.count_right(victim.network, Examples(sent, labels))

        inputs = ["attacked", victim.name, source and source.name, photos.test, steps]
        return Measured.of(runs.once(inputs, count), len(labels))

    fixed = [restricted(backbone, share, share) for share in _FIXED_SHARES]
    victims = {f"{each.fixed_blocks}, {each.fixed_pixels} fixed": each for each in fixed}
    rows = []
    for title, options in (victims | {"mosaic": Options(backbone=backbone)}).items():
        victim = runs.train(title, seeded_keys(options, photos), recipe, photos)
        guess = runs.train(f"{title}, guessed key", seeded_keys(options, photos, 1), recipe, photos)
        runs.reporter.note(f"Attacking: {title}")
        sources = dict(zip(("noise", *_ATTACKS), (None, plain, guess, victim), strict=True))
        untouched = Measured.of(runs.right_answers(victim, photos.test), len(labels))
        attacked = {name: accuracy(victim, source) for name, source in sources.items()}
        rows.append({"victim": title, "clean": untouched} | attacked)
    notes = [
        f"Accuracy, with 95% intervals, after {steps} steps of PGD at {LEVELS}/255, crafted on: a "
        "plain fine-tuned model; one fine-tuned under a guessed key with the same restriction; and "
        f"the victim with its true key. Noise is {LEVELS} levels up or down at random.",
        "mosaic draws new turns and tints for every changed image, and the attack sees one draw a "
        "step. One that averaged over many would do better.",
        f"{backbone}, {photos}, {spell_recipe(recipe)}, on {runs.machine}.",
    ]
    return Findings("adversarial", rows, notes, _plot(rows))


def _plot(rows: list[dict[str, Any]]) -> bytes:
    figure, [axes] = new_plot()
    names = [row["victim"] for row in rows]
    for column in ("clean", "noise", *_ATTACKS):
        error_bars(axes, names, [row[column] for row in rows], label=column.replace("_", " "))
    axes.set(xlabel="Victim", ylabel="Accuracy")
    axes.legend()
    return as_png(figure)
