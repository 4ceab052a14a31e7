"""The audit as files: JSON, one self-contained HTML page, and a picture."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from veilvit_owner.audit.run import Audit
from veilvit_owner.audit.symmetry import Indices
from veilvit_owner.reports.pages import render
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.files import replace_private
from veilvit_shared.photos.pictures import data_url, png, sheet

_WORST_ROWS, _OTHER_ROWS = 12, 12
_NEEDS = {
    "weight_matching": "the pretrained weights",
    "ciphertext_only": "nothing more",
    "known_plaintext": "one plain photo",
    "reassembly": "similar photos",
    "placement": "similar photos",
    "repeated_views": "near-duplicates",
}
_FIGURES = {
    "model_key_recovered": "{:.0%} of the model key",
    "image_key_recovered": "{:.0%} of the image key",
    "pixel_key_recovered": "{:.0%} of the pixel key",
    "views": "{} views",
    "from_one_view": "{:.0%} from one",
    "from_copies": "{:.0%} from copies",
    "from_a_burst": "{:.0%} from a burst that is sent as it is",
    "from_a_guarded_burst": "{:.0%} from one that the client lines up",
}
ATTACK_HEADER = ("Attack", "Needs", "Neighbours restored", "Detail")


def attack_rows(audit: Audit) -> Iterator[tuple[str, str, str, str]]:
    for name, outcome in audit.outcomes.items():
        figures = dict(outcome.figures)
        restored = figures.pop("neighbours_restored", None)
        yield (
            name.replace("_", " ").capitalize(),
            _NEEDS[name],
            "-" if restored is None else f"{restored:.0%}",
            ", ".join(_FIGURES[figure].format(value) for figure, value in figures.items()),
        )


def next_step(audit: Audit) -> str:
    elsewhere = "keep them on your own machine, or use confidential hardware"
    if not SCHEMES[audit.tiling.scheme].has_gaps:
        return (
            "Send these photos in paper only if the server may see them whole. Otherwise leave out "
            "--scheme paper, and run the audit again for the default, mosaic."
        )
    if audit.level == "fragments":
        return (
            "Look at the worst photos. If a server may see that much, go on and train. If small "
            f"details, such as text or marks on skin, are the secret, {elsewhere}."
        )
    return (
        "Don't send these photos unless a server may see what the worst of them show. If only a "
        f"few come back, take those out and run the audit again. Otherwise {elsewhere}."
    )


def audit_section(audit: Audit) -> dict[str, Any]:
    """What audit_section.html shows."""
    ranked, columns = _ranked(audit), _columns(audit)
    shown = [*ranked[:_WORST_ROWS], *_spread(ranked[_WORST_ROWS:], _OTHER_ROWS)]
    rows = [
        {
            "file": audit.paths[number],
            "rank": ranked.tolist().index(number) + 1,
            "restored": audit.worst_cases.restored[number],
            "pictures": [data_url(pictures[number]) for pictures in columns.values()],
        }
        for number in shown
    ]
    table = {"header": ATTACK_HEADER, "attacks": attack_rows(audit)}
    return {"audit": audit, **table, "titles": columns, "rows": rows, "next_step": next_step(audit)}


def save_audit(audit: Audit, out: Path) -> Path:
    """Replace any earlier audit in `out`, and return the page's path. It holds plain photos."""
    worst_to_best = _spread(_ranked(audit), 5)
    picture = sheet({title: list(each[worst_to_best]) for title, each in _columns(audit).items()})
    replace_private(out / "audit.json", json.dumps(audit.summary(), indent=2).encode())
    replace_private(out / "audit.png", png(picture))
    replace_private(out / "audit.html", render("audit.html", **audit_section(audit)).encode())
    return out / "audit.html"


def _ranked(audit: Audit) -> Indices:
    return np.argsort(-audit.worst_cases.restored, kind="stable")


def _columns(audit: Audit) -> dict[str, Pixels]:
    best = audit.worst_cases.pictures
    return {"Your photo": audit.originals, "What is sent": audit.sent, "What a server gets": best}


def _spread(ranked: Indices, most: int) -> Indices:
    return ranked[np.linspace(0, len(ranked) - 1, min(most, len(ranked))).astype(int)]
