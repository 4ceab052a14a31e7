"""The audit from end to end: a sample, fresh keys, six attacks and a verdict."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from veilvit_owner.audit.attacks import FULL, QUICK, Attacks, Budget, Outcome
from veilvit_owner.audit.scoring import FRAGMENTS, RECOGNISABLE, chance
from veilvit_owner.data.datasets import Photos, as_source, find_dataset
from veilvit_owner.data.duplicates import distinct
from veilvit_owner.data.listing import Dataset, Labelled
from veilvit_owner.data.photo_files import is_archive, photos_under
from veilvit_owner.data.sampling import draw_sample, in_turns
from veilvit_owner.method.keys import make_keys
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.pretrained import network_spec, plain_weights
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import InputError

_LEAST_PHOTOS = 4
_ENOUGH_TO_LEARN_FROM = 100
# The other two need more than the upload: a plain photo, or near-duplicates that `train` drops.
_FROM_THE_UPLOAD_ALONE = ("weight_matching", "ciphertext_only", "reassembly", "placement")
_VERDICTS = {
    "exposed": "Exposed: a server can rebuild these photos.",
    "partly": "Partly exposed: a server can rebuild parts of these photos.",
    "fragments": "Fragments: these attacks got loose pieces, and few outlines.",
}


@dataclass(frozen=True)
class Audit:
    tiling: Tiling
    outcomes: dict[str, Outcome]
    paths: list[Path]  # of the photos that were attacked
    originals: Pixels
    sent: Pixels
    teaching_photos: int

    @property
    def best_attack(self) -> str:
        def strength(name: str) -> float:
            return self.outcomes[name].figures.get("neighbours_restored", -1)

        return max(_FROM_THE_UPLOAD_ALONE, key=strength)

    @property
    def neighbours_restored(self) -> float:
        return float(self.outcomes[self.best_attack].restored.mean())

    @cached_property
    def worst_cases(self) -> Outcome:
        """Each photo under whichever attack did best on it."""
        rebuilt = [o for name in _FROM_THE_UPLOAD_ALONE if (o := self.outcomes[name]).restored.size]
        restored = np.array([outcome.restored for outcome in rebuilt])
        pictures = [rebuilt[best].pictures[photo] for photo, best in enumerate(restored.argmax(0))]
        return Outcome({}, restored.max(axis=0), np.stack(pictures))

    @property
    def share_above_half(self) -> float:
        return float(np.mean(self.worst_cases.restored > RECOGNISABLE))

    @property
    def level(self) -> str:
        if self.neighbours_restored > RECOGNISABLE:
            return "exposed"
        in_parts = self.neighbours_restored > FRAGMENTS or self.share_above_half >= 0.01
        return "partly" if in_parts else "fragments"

    @property
    def verdict(self) -> str:
        restored, share = self.neighbours_restored, self.share_above_half
        verdict = _VERDICTS[self.level]
        verdict += (
            f" The best attack put back {restored:.0%} of neighbouring tiles (chance is "
            f"{chance(self.tiling.grid):.0%}), and more than half in {share:.1%} of photos."
        )
        if restored <= RECOGNISABLE:
            verdict += " Colours, textures, small details and the kind of thing stay visible."
            if self.teaching_photos < _ENOUGH_TO_LEARN_FROM:
                verdict += (
                    f" It had only {self.teaching_photos} photos to learn from, "
                    "so expect a real server to get more."
                )
        return verdict

    def summary(self) -> dict[str, Any]:
        return {
            "neighbours_restored": self.neighbours_restored,
            "share_above_half": self.share_above_half,
            "chance": chance(self.tiling.grid),
            "best_attack": self.best_attack,
            "verdict": self.verdict,
            "scheme": self.tiling.scheme,
            "tiling": self.tiling.model_dump(mode="json"),
            "images": len(self.paths),
            "teaching_images": self.teaching_photos,
            "attacks": {name: outcome.figures for name, outcome in self.outcomes.items()},
        }


def audit(
    photos: Photos,
    options: Options | None = None,
    *,
    full: bool = False,
    budget: Budget | None = None,
    reporter: Reporter | None = None,
) -> Audit:
    """Attack a sample of `photos` as `options` would send it, under throw-away keys.

    `full`, or a `budget`, sets the effort. `reporter` gets the progress. Nothing is sent anywhere.
    Too few readable photos raise InputError.
    """
    options, dataset = options or Options(), _labelled_or_loose(photos)
    listed = [photo for split in dataset.for_training() for photo in split]
    tiling, budget = options.tiling_for(listed), budget or (FULL if full else QUICK)
    return audit_listed(listed, options, tiling, reporter or Reporter(), budget)


def audit_listed(
    listed: list[Labelled],
    options: Options,
    tiling: Tiling,
    reporter: Reporter,
    budget: Budget | None = None,
) -> Audit:
    budget = budget or QUICK
    model_key, cipher = make_keys(tiling, options.fixed_blocks, options.fixed_pixels)
    if not cipher.one_order:  # then each photo is a puzzle of its own
        budget = budget.for_puzzles_of(tiling.tiles)
    public = plain_weights(options.backbone, network_spec(options.backbone, tiling, classes=2))
    if options.leaves_out_near_duplicates:  # as `train` does; nor is a target's copy learned from
        listed = distinct(in_turns(listed, budget.photos), reporter)
    sample = draw_sample(listed, budget.photos, tiling, reporter)
    if len(sample.paths) < _LEAST_PHOTOS:
        raise InputError(
            f"There are {len(sample.paths)} different readable photos, too few to audit.",
            f"Give at least {_LEAST_PHOTOS}, and better a few hundred.",
        )
    attacks = Attacks(sample.pixels, cipher, budget, reporter)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outcomes = {
            "weight_matching": attacks.weight_matching(public, model_key),
            "ciphertext_only": attacks.ciphertext_only(),
            "known_plaintext": attacks.known_plaintext(),
            "reassembly": attacks.reassembly(),
            "placement": attacks.placement(),
            "repeated_views": attacks.repeated_views(),
        }
    count = len(attacks.targets)
    sent = tiling.paste(attacks.sent[:count])
    teaching = len(sample.paths) - count
    return Audit(tiling, outcomes, sample.paths[:count], attacks.targets, sent, teaching)


def _labelled_or_loose(photos: Photos) -> Dataset:
    """Labels only balance the sample, so loose photos will do too."""
    try:
        (dataset := find_dataset(photos)).for_training()
    except InputError:
        root = as_source(photos).photos
        if not (isinstance(root, Path) and (root.is_dir() or is_archive(root))):
            raise
        return Dataset(root, splits={"train": [Labelled(path, "") for path in photos_under(root)]})
    return dataset
