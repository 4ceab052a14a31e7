"""The audit as files: JSON, one self-contained HTML page, and a picture."""

import base64
import io
import json
from collections.abc import Iterator
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from veilvit_owner.audit.run import Audit
from veilvit_owner.audit.symmetry import Indices
from veilvit_owner.pictures import sheet
from veilvit_shared.files import write_private
from veilvit_shared.terminal import printable
from veilvit_shared.tiling import Pixels

_WORST_ROWS, _OTHER_ROWS = 12, 12
_NEEDS = {
    "weight_matching": "the public checkpoint",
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
    "from_one_view": "{:.2f} from one",
    "from_copies": "{:.2f} from copies",
    "from_a_burst": "{:.2f} from a burst",
}
ATTACK_HEADER = ("Attack", "Needs", "Neighbours restored", "Detail")


def attack_rows(audit: Audit) -> Iterator[tuple[str, str, str, str]]:
    for name, outcome in audit.outcomes.items():
        figures = dict(outcome.figures)
        restored = figures.pop("neighbours_restored", None)
        yield (
            name.replace("_", " ").capitalize(),
            _NEEDS[name],
            "-" if restored is None else f"{restored:.2f}",
            ", ".join(_FIGURES[figure].format(value) for figure, value in figures.items()),
        )


def save_audit(audit: Audit, out: Path) -> Path:
    """Replace any earlier audit in `out`, and return the page's path. It holds plain photos."""
    best = audit.worst_cases
    ranked = np.argsort(-best.restored, kind="stable")
    columns = {
        "Original": audit.originals,
        "Sent": audit.sent,
        "Best reconstruction": best.pictures,
    }
    shown = [*ranked[:_WORST_ROWS], *_spread(ranked[_WORST_ROWS:], _OTHER_ROWS)]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        audit=audit,
        header=ATTACK_HEADER,
        attacks=attack_rows(audit),
        titles=columns,
        rows=[
            {
                "file": printable(str(audit.paths[number])),
                "rank": ranked.tolist().index(number) + 1,
                "restored": best.restored[number],
                "pictures": [_data_url(pictures[number]) for pictures in columns.values()],
            }
            for number in shown
        ],
    )
    picture = io.BytesIO()
    worst_to_best = _spread(ranked, 5)
    sheet({title: list(each[worst_to_best]) for title, each in columns.items()}).save(
        picture, "PNG"
    )
    for name, content in {
        "audit.json": json.dumps(audit.summary(), indent=2).encode(),
        "audit.html": page.encode(),
        "audit.png": picture.getvalue(),
    }.items():
        (out / name).unlink(missing_ok=True)
        write_private(out / name, content)
    return out / "audit.html"


def _spread(ranked: Indices, most: int) -> Indices:
    return ranked[np.linspace(0, len(ranked) - 1, min(most, len(ranked))).astype(int)]


def _data_url(pixels: Pixels) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
