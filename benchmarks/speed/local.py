"""The client's own work: reading a large photo, and starting up."""

import io
import subprocess
import sys

import numpy as np
from benchmarks.speed.bench import TINY, Bench, compare, seconds
from PIL import Image
from skimage import data
from torchvision import transforms

from veilvit_client import Client
from veilvit_owner.data.photo_files import photos_under
from veilvit_shared.cipher import SCHEMES

REPEATS = 15


def phone_photo() -> bytes:
    """12 megapixels with a sensor's noise, so that the file is as large as a phone's."""
    enlarged = np.asarray(Image.fromarray(data.coffee()).resize((4032, 3024)))
    noisy = enlarged + np.random.default_rng(0).normal(0, 3, (3024, 4032, 1))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=92
    )
    return file.getvalue()


def measure(bench: Bench) -> None:
    large, small = phone_photo(), next(photos_under(bench.flowers / "test"))
    plain = transforms.Compose(
        [transforms.Resize(224), transforms.CenterCrop(224), transforms.PILToTensor()]
    )
    imports = [
        sys.executable,
        "-c",
        "import numpy, PIL.Image, httpx; from pydantic import BaseModel",
    ]
    for scheme in SCHEMES:
        (invitation := bench.work / "local.invite").unlink(missing_ok=True)
        with bench.owner() as owner:
            owner.invite(bench.model(TINY, scheme), invitation)
        with Client(invitation) as client:
            tiles, runs = client.encrypt(small)[None], []
            for _ in range(REPEATS):
                ours = seconds(lambda: client.encrypt(large))
                theirs = seconds(lambda: plain(Image.open(io.BytesIO(large)).convert("RGB")))
                at_server = min(seconds(lambda t=tiles: client.logits(t)) for _ in range(3))
                cold = bench.run("client", "predict", "--invite", invitation, small) - at_server
                runs.append(
                    [ours, theirs, cold, seconds(lambda: subprocess.run(imports, check=True))]
                )
        ours, theirs, cold, importing = 1000 * np.transpose(runs)
        title = f"12-megapixel JPEG of {len(large) / 1e6:.1f} MB to tiles, {scheme}"
        compare(title, "ms", ours, theirs, invert=True)
        compare(f"Cold predict against the imports, {scheme}", "ms", cold, importing)
