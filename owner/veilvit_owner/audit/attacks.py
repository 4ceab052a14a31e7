"""Running the six attacks on a sample, and scoring each."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_owner.audit import ciphertext_only, jigsaw, repeated_views
from veilvit_owner.audit.known_plaintext import recover_image_key
from veilvit_owner.audit.neighbours import NeighbourModel, train_neighbours
from veilvit_owner.audit.placement import PlacementModel, likeliest_pieces
from veilvit_owner.audit.scoring import Layouts, key_recovered, neighbours_restored
from veilvit_owner.audit.symmetry import Indices
from veilvit_owner.audit.template import Templates
from veilvit_owner.audit.weight_matching import recover_model_key
from veilvit_owner.method.keys import ModelKey
from veilvit_owner.method.model_cipher import encrypt_model
from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.cipher.tiling import Pixels, turn
from veilvit_shared.nn.network import Weights
from veilvit_shared.parallel import in_parallel


class Budget(NamedTuple):
    photos: int  # read in all; those that are not targets teach the attacker
    targets: int
    neighbour_steps: int
    placement_steps: int
    solver: jigsaw.Effort
    bursts: int

    def for_puzzles_of(self, tiles: int) -> Self:
        """A larger puzzle needs more moves, so fewer of the largest are solved."""
        moves = round(self.solver.moves * max(tiles / 144, 1))
        targets = math.ceil(self.targets / max(tiles / 196, 1) ** 2)
        return self._replace(targets=targets, solver=self.solver._replace(moves=moves))


QUICK = Budget(600, 100, 1800, 500, jigsaw.Effort(200, 1_000_000), 4)
FULL = Budget(1400, 400, 4000, 1500, jigsaw.Effort(300, 1_500_000), 12)


@dataclass(frozen=True)
class Outcome:
    """What one attack got."""

    figures: dict[str, float]
    # One for each target, unless it got only a key.
    restored: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    pictures: Pixels = field(default_factory=lambda: np.empty(0, np.uint8))


class Attacks:
    """The first `budget.targets` photos are attacked. The others are the attacker's own."""

    def __init__(self, photos: Pixels, cipher: Cipher, budget: Budget, reporter: Reporter) -> None:
        self._cipher, self._budget, self._reporter = cipher, budget, reporter
        self._tiling = cipher.tiling
        self._one_order = cipher.one_order
        self.targets, self._own = np.split(photos, [min(budget.targets, len(photos) // 2)])
        self.sent = np.concatenate([cipher.encrypt(photo[None]) for photo in photos[:500]])
        # Attacks 4 to 6 are granted the pixel key. Only `_scored` reads the true places.
        self._tiles, choices = cipher.unkeyed_tiles(self.targets)
        self._true_places, self._true_values = choices.places, tuple(cipher.value_order)
        self._grey = bool(np.median(np.ptp(self.targets, axis=3).mean(axis=(1, 2))) < 1)
        # With no gaps and many images in one order, there is little to learn.
        self._neighbour_steps = budget.neighbour_steps // (6 if self._one_order else 1)

    def weight_matching(self, public: Weights, model_key: ModelKey) -> Outcome:
        encrypted = encrypt_model(public, model_key)
        blocks, values = recover_model_key(encrypted, public, len(model_key.blocks))
        key, count = self._cipher.key, len(blocks)
        known = np.concatenate([blocks, values])
        found = np.concatenate([np.full(len(key.blocks) - count, -1), known])
        truth = model_key.blocks[:count] + model_key.values
        figures = {
            "model_key_recovered": key_recovered(known, truth),
            "image_key_recovered": key_recovered(found, key.blocks + key.values),
        }
        if not count:  # the model says nothing of their order
            return Outcome(figures)
        return self._under_key(figures, np.argsort(blocks), values)

    def ciphertext_only(self) -> Outcome:
        values = self._rough_values
        share = key_recovered(
            values, self._true_values, any_turn=True, any_colours=True, grey=self._grey
        )
        layout = np.empty(0, np.intp)
        if self._one_order:
            unshuffled = self.sent.take(np.argsort(values), axis=2)
            layout = ciphertext_only.recover_block_layout(unshuffled, self._tiling.grid)
        return self._under_key({"pixel_key_recovered": share}, layout, values)

    def known_plaintext(self) -> Outcome:
        blocks, values = recover_image_key(
            self.targets[0], self.sent[0], self._tiling, self._rough_values
        )
        share = key_recovered(
            values, self._true_values, any_turn=self._tiling.turned, grey=self._grey
        )
        return self._under_key({"pixel_key_recovered": share}, np.argsort(blocks), values)

    def reassembly(self) -> Outcome:
        def solve(tiles: Pixels) -> tuple[Indices, Indices]:
            return jigsaw.solve(self._scores(tiles), self._tiling.grid, self._budget.solver)

        return self._each_puzzle("Reassembling", solve)

    def placement(self) -> Outcome:
        steps, report = self._budget.placement_steps, self._progress("Learning places")
        model = PlacementModel(self._own, self._tiling, steps, report)

        def solve(tiles: Pixels) -> tuple[Indices, Indices]:
            prior = np.mean([model.prior(image) for image in tiles], axis=0)
            start = likeliest_pieces(prior)
            return jigsaw.settle(self._scores(tiles), prior, start, self._budget.solver.moves)

        learned = self._each_puzzle("Placing", solve)
        templates = Templates(self._own, self._tiling)
        layouts = [templates.place(*each) for each in zip(self.targets, self._tiles, strict=True)]
        matched = self._scored({}, _stacked(layouts), self._tiles)
        return max(learned, matched, key=lambda outcome: outcome.restored.mean())

    def repeated_views(self) -> Outcome:
        """Shifted shots bridge the gaps, if tiles are wider than gaps. Copies average the veil."""
        tiling, effort = self._tiling, self._budget.solver
        random, count = np.random.default_rng(0), min(self._budget.bursts, len(self.targets))
        if self._one_order:  # every photo is the same puzzle
            count = 1
        model = copy.deepcopy(self._neighbours).requires_grad_()
        steps, report = max(self._neighbour_steps // 8, 1), self._progress("Learning from copies")
        train_neighbours(self._own, repeated_views.averaged_tiling(tiling), steps, report, model)
        layouts: dict[str, list[tuple[Indices, Indices]]] = defaultdict(list)
        for done, (photo, tiles) in enumerate(zip(self.targets[:count], self._tiles, strict=False)):
            copies, burst = (
                repeated_views.other_shots(photo, shift, random)
                for shift in (0, repeated_views.HAND_SHAKE)
            )
            scores = {"from_one_view": self._neighbours.scores(tiles)}
            copied = self._cipher.unkeyed_tiles(copies)[0]
            scores["from_copies"] = model.scores(repeated_views.average(tiles, copied))
            bursts = {"from_a_burst": self._cipher.unkeyed_tiles(burst)[0]}
            if isinstance(self._cipher, Mosaic):
                bursts["from_a_guarded_burst"] = repeated_views.guarded(self._cipher, photo, burst)
            for name, views in bursts.items():
                if (bridges := repeated_views.bridge_scores(tiles, views, tiling)) is not None:
                    scores[name] = scores["from_one_view"] + bridges
            for name, each in scores.items():
                layouts[name].append(jigsaw.solve(each, tiling.grid, effort))
            self._progress("Comparing views")((done + 1) / count)
        figures = {
            name: float(self._restored(_stacked(each)).mean()) for name, each in layouts.items()
        }
        best = _stacked(layouts[max(figures, key=figures.__getitem__)])
        return self._scored({"views": repeated_views.VIEWS} | figures, best, self._tiles)

    @cached_property
    def _rough_values(self) -> Indices:
        return ciphertext_only.recover_pixel_key(self.sent)

    @cached_property
    def _neighbours(self) -> NeighbourModel:
        report = self._progress("Learning edges")
        return train_neighbours(self._own, self._tiling, self._neighbour_steps, report)

    def _scores(self, tiles: Pixels) -> jigsaw.Scores:
        """From all (images, tiles, ...) that share one order."""
        total = sum(self._neighbours.scores(image) for image in tiles)
        return np.asarray(total / len(tiles), np.float32)

    def _each_puzzle(
        self, task: str, solve: Callable[[Pixels], tuple[Indices, Indices]]
    ) -> Outcome:
        self._neighbours  # noqa: B018 - trained here, before the threads ask for it
        if self._one_order:
            return self._scored({}, _stacked([solve(self._tiles)] * len(self._tiles)), self._tiles)
        layouts, threads = [], torch.get_num_threads()
        torch.set_num_threads(1)  # the puzzles already fill the cores
        try:
            for layout in in_parallel(solve, self._tiles[:, None]):
                layouts.append(layout)
                self._progress(task)(len(layouts) / len(self._tiles))
        finally:
            torch.set_num_threads(threads)
        return self._scored({}, _stacked(layouts), self._tiles)

    def _under_key(self, figures: dict[str, float], layout: Indices, values: Indices) -> Outcome:
        """A guessed key rebuilds photos only where the key holds their order."""
        if not self._one_order:
            return Outcome(figures)
        count = len(self.targets)
        tiles = self.sent[:count].take(np.argsort(values), axis=2).reshape(self._tiles.shape)
        return self._scored(figures, _stacked([(layout, np.zeros_like(layout))] * count), tiles)

    def _restored(self, layouts: Layouts) -> NDArray[np.float64]:
        true_places = self._true_places[: len(layouts.tiles)]
        return neighbours_restored(layouts, true_places, self._tiling.grid)

    def _scored(self, figures: dict[str, float], layouts: Layouts, tiles: Pixels) -> Outcome:
        restored = self._restored(layouts)
        laid = turn(tiles[np.arange(len(restored))[:, None], layouts.tiles], layouts.turns)
        figures = figures | {"neighbours_restored": float(restored.mean())}
        return Outcome(figures, restored, self._tiling.paste(laid))

    def _progress(self, task: str) -> Callable[[float], None]:
        return lambda fraction: self._reporter.progress(task, fraction)


def _stacked(layouts: list[tuple[Indices, Indices]]) -> Layouts:
    return Layouts(*map(np.stack, zip(*layouts, strict=True)))
