"""The watermark against stolen and innocent models, beside the method as it was published."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from veilvit_owner.data.duplicates import Surveyed
from veilvit_owner.experiments.findings import Findings, as_png, new_plot
from veilvit_owner.experiments.inputs import Photos
from veilvit_owner.experiments.runs import Runs, digest_of
from veilvit_owner.experiments.suspects import ResnetSubject, Subject, Suspect
from veilvit_owner.options import Options
from veilvit_owner.watermark.bits import MATCH_BELOW, BitKeys
from veilvit_owner.watermark.record import tensors_hash
from veilvit_shared.errors import InputError
from veilvit_shared.nn.network import TileNetwork, scale
from veilvit_shared.training.examples import Examples

_PUBLISHED_PROBES = 10
_GROUPS = ("stolen", "innocent", "removal")


class Result(NamedTuple):
    group: str
    kind: str
    rate: float | None  # None if it can't be compared
    published_rate: float | None = None
    accuracy: float | None = None


def watermarks(
    runs: Runs,
    photos: Photos,
    other: Photos,
    models: list[Options],
    innocents: int,
    epochs: int | None,
    with_resnet: bool = False,
) -> Findings:
    """Each model gets `innocents` fine-tunes on `photos`' classes, and as many on `other`."""
    shares = _shared_out(photos, 2 + innocents)
    other_data = [
        each._replace(train=each.train[: len(shares[0].train)])
        for each in _shared_out(other, innocents)
    ]
    subjects = [Subject(runs, options, shares, other_data, epochs) for options in models]
    if with_resnet:
        subjects.append(ResnetSubject(runs, Options(scheme="paper"), shares, other_data, epochs))
    results = {s.title: list(_judged(runs, s, subjects, shares[0])) for s in subjects}
    rows = [row for title, each in results.items() for row in _rows(title, each)]
    notes = [_conclusion(title, each) for title, each in results.items()]
    notes.append(
        f"Each owner has {shares[0]}, on {runs.machine}. ViT and Swin follow the default "
        "recipe. The published method reads the mean "
        f"activation of the middle layer over {_PUBLISHED_PROBES} photos."
    )
    return Findings("watermark", rows, notes, _plot(results))


def _shared_out(photos: Photos, count: int) -> list[Photos]:
    """Disjoint training and validation photos, with the classes in proportion."""

    def dealt(each: list[Surveyed], hand: int) -> list[Surveyed]:
        chosen = set(sorted(each, key=lambda photo: photo.label)[hand::count])
        return [photo for photo in each if photo in chosen]

    if (
        len(photos.validation) < count
        or min(Counter(p.label for p in photos.train).values()) < count
    ):
        raise InputError(
            f"There are too few photos to share among {count} models.",
            "Give more, or lower --innocents.",
        )
    return [
        photos._replace(train=dealt(photos.train, hand), validation=dealt(photos.validation, hand))
        for hand in range(count)
    ]


def _judged(
    runs: Runs, subject: Subject, subjects: list[Subject], photos: Photos
) -> Iterator[Result]:
    owner, mark = subject.owner, subject.mark
    runs.reporter.note(f"Judging suspects: {subject.title}")
    suspects = list(subject.suspects())
    for other in subjects:
        if other is not subject:
            same_base = other.public.keys() == subject.public.keys()
            kind = "Fine-tuned in the other scheme" if same_base else "Another architecture"
            suspects += (Suspect("innocent", kind, s.weights, False) for s in other.fine_tunes())
    with runs.examples(owner.keys, photos.test) as test:
        with runs.examples(owner.keys, photos.train[:_PUBLISHED_PROBES]) as probes:
            tiles = torch.tensor(probes.tiles[np.arange(len(probes.labels))])
        own = _mean_activation(owner.network, tiles)
        published = BitKeys.draw(len(own), np.random.default_rng(0), barely=True).tied_to(own)
        others = [each.train for each in (*subject.shares[1:], *subject.other_data)]
        titles, marked = [each.title for each in subjects], tensors_hash(mark.tensors())
        about = digest_of([owner.name, marked, titles, len(suspects), others, photos.test])
        for number, suspect in enumerate(suspects):
            judge = partial(_judge, runs, subject, suspect, (published, tiles), test)
            yield Result(*runs.once(["suspect", number, suspect.kind, about], judge))
    random = BitKeys.draw(len(mark.own), np.random.default_rng(1))
    rate = random._replace(bits=mark.keys.bits).bit_error_rate(mark.own)
    yield Result("innocent", "The owner's model, with random keys", rate)


def _judge(
    runs: Runs,
    subject: Subject,
    suspect: Suspect,
    published: tuple[BitKeys, Tensor],
    test: Examples,
) -> Result:
    weights = suspect.weights()
    try:
        rate: float | None = subject.mark.compare(weights, subject.public).bit_error_rate
    except InputError:
        rate = None
    result = Result(suspect.group, suspect.kind, rate)
    if not suspect.runs:
        return result
    if suspect.group == "innocent":  # it may have other classes
        weights |= subject.owner.network.head.state_dict(prefix="head.")
    network = subject.build(subject.owner.keys.network, weights).to(runs.hardware.device)
    keys, tiles = published
    result = result._replace(published_rate=keys.bit_error_rate(_mean_activation(network, tiles)))
    if suspect.group == "innocent":
        return result
    return result._replace(accuracy=runs.count_right(network, test) / len(test.labels))


@torch.no_grad()
def _mean_activation(network: TileNetwork, tiles: Tensor) -> Tensor:
    tokens = network.embed(scale(tiles.to(network.head.weight.device)))
    tokens = network.run(tokens, stop=len(network.layer_names()) // 2 + 1)
    channels_last = tokens.movedim(1, -1) if hasattr(network, "conv1") else tokens
    return channels_last.flatten(0, -2).mean(dim=0).cpu()


def _rows(title: str, results: list[Result]) -> Iterator[dict[str, Any]]:
    kinds = defaultdict(list)
    for result in sorted(results, key=lambda result: _GROUPS.index(result.group)):
        kinds[result.group, result.kind].append(result)
    for (group, kind), each in kinds.items():
        rates = [result.rate for result in each if result.rate is not None]
        published = [r.published_rate for r in each if r.published_rate is not None]
        yield {
            "model": title,
            "group": group,
            "suspect": kind,
            "models": len(each),
            "matches": sum(rate < MATCH_BELOW for rate in rates),
            "not_compared": len(each) - len(rates),
            "least_error_rate": min(rates, default=None),
            "as_published": min(published, default=None),
            "accuracy": each[0].accuracy,
        }


def _conclusion(title: str, results: list[Result]) -> str:
    groups = [[result for result in results if result.group == group] for group in _GROUPS[:2]]
    stolen, innocent = ([r.rate for r in each if r.rate is not None] for each in groups)
    matched = [sum(rate < MATCH_BELOW for rate in rates) for rates in (stolen, innocent)]
    text = (
        f"{title}: {matched[0]} of {len(groups[0])} stolen and {matched[1]} of {len(groups[1])} "
        f"innocent suspects match. The margin is {min(innocent) - max(stolen):.3f}, "
        f"from {max(stolen):.3f} to {min(innocent):.3f}. "
    )
    removed = [
        r for r in results if r.group == "removal" and (r.rate is None or r.rate >= MATCH_BELOW)
    ]
    if not removed:
        return text + "No attempt removed the mark."
    best = max(removed, key=lambda result: result.accuracy or 0)
    return text + (
        f"The cheapest way to avoid a match ({best.kind.lower()}) takes accuracy from "
        f"{results[0].accuracy:.3f} to {best.accuracy:.3f}."
    )


def _plot(results: dict[str, list[Result]]) -> bytes:
    figure, panels = new_plot(2)
    for axes, field in zip(panels, ("rate", "published_rate"), strict=True):
        for shift, group in enumerate(_GROUPS[:2]):
            points = [
                (getattr(result, field), place + 0.2 * shift - 0.1)
                for place, each in enumerate(results.values())
                for result in each
                if result.group == group and getattr(result, field) is not None
            ]
            rates, places = np.transpose(points)
            axes.scatter(rates, places, s=14, alpha=0.6, label=group)
        axes.axvline(MATCH_BELOW, color="grey", linestyle=":")
        axes.set(xlabel="Bit error rate", xlim=(-0.02, 0.75), yticks=[])
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].set_title("veilvit")
    panels[1].set_title("As published")
    panels[1].legend()
    return as_png(figure)
