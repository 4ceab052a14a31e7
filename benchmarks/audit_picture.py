"""Draw the audit's attacks on photos that may be published: those that scikit-image ships.

Usage: python benchmarks/audit_picture.py PHOTOS OUT.jpg

PHOTOS only teaches the attacker, and is not shown.
"""

import sys
from pathlib import Path

import numpy as np
from skimage import data

from veilvit_owner import Options, Reporter
from veilvit_owner.audit.attacks import QUICK, Attacks
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.method.keys import make_keys
from veilvit_shared.cipher.tiling import Pixels, Scheme
from veilvit_shared.photos.pictures import sheet
from veilvit_shared.photos.reading import read_for

SHOWN = (data.astronaut(), data.chelsea(), data.coffee())


def attacks(scheme: Scheme) -> tuple[Attacks, Pixels]:
    tiling = Options(scheme=scheme).tiling()
    listed = find_dataset(Path(sys.argv[1])).splits["train"]
    teaching = draw_sample(listed, QUICK.photos, tiling, Reporter()).pixels
    photos = np.concatenate([[read_for(tiling, photo) for photo in SHOWN], teaching])
    server = Attacks(photos, make_keys(tiling)[1], QUICK._replace(targets=len(SHOWN)), Reporter())
    return server, tiling.paste(server.sent[: len(SHOWN)])


def main() -> None:
    (paper, sent_in_paper), (mosaic, sent_in_mosaic) = attacks("paper"), attacks("mosaic")
    from_paper, from_mosaic = paper.ciphertext_only(), mosaic.reassembly()
    print("Neighbours restored:", from_paper.restored, from_mosaic.restored)
    columns = {
        "Photo": paper.targets,
        "Sent in paper": sent_in_paper,
        "Rebuilt from paper": from_paper.pictures,
        "Sent in mosaic": sent_in_mosaic,
        "Rebuilt from mosaic": from_mosaic.pictures,
    }
    sheet({title: list(each) for title, each in columns.items()}).save(sys.argv[2], quality=85)


if __name__ == "__main__":
    main()
