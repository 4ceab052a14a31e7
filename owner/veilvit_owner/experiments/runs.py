"""Training and testing with a memory: what an earlier run finished, or began, is picked up."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from safetensors.torch import load, save

from veilvit_owner.data.duplicates import Surveyed
from veilvit_owner.data.photo_files import digest, photo_bytes
from veilvit_owner.experiments.inputs import Photos
from veilvit_owner.keystore.records import Keys
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.pretrained import encrypted_backbone
from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.files import replace_private
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.nn.network import TileNetwork, Weights
from veilvit_shared.parallel import in_parallel
from veilvit_shared.photos.reading import encrypt_photo, read_for
from veilvit_shared.protocol.messages import Progress, Recipe
from veilvit_shared.training.examples import Examples, Indices, RowFile, pieces
from veilvit_shared.training.loop import Callback, FineTuning

Found = TypeVar("Found")

CHECKPOINT_SECONDS = 30


class Trained(NamedTuple):
    name: str  # stands for everything that went into it
    keys: Keys
    network: TileNetwork
    seconds: float
    set_size: int | None = None


class Runs:
    def __init__(self, out: Path, reporter: Reporter | None = None) -> None:
        self.out, self.reporter, self.hardware = out, reporter or Reporter(), choose_hardware()
        threads = torch.get_num_threads()
        self.machine = f"{self.hardware}, {threads} thread{'s' * (threads > 1)}"
        self._folder = out / "runs"
        self._folder.mkdir(parents=True, exist_ok=True)

    def once(self, inputs: Sequence[object], find: Callable[[], Found]) -> Found:
        """What `find` gives, which must suit JSON. For the same `inputs` it is read back."""
        path = self._folder / f"{digest_of(inputs)}.json"
        if not path.exists():
            replace_private(path, json.dumps(find()).encode())
        return json.loads(path.read_bytes())

    def train(
        self,
        title: str,
        keys: Keys,
        recipe: Recipe,
        photos: Photos,
        *,
        from_scratch: bool = False,
        start: Trained | None = None,
        build: Callable[..., TileNetwork] = build_network,
    ) -> Trained:
        """From the backbone under k_M, or from `start`. From scratch, photos are augmented."""
        taught = (photos.train, photos.validation)
        name = digest_of([keys, recipe, *taught, from_scratch, start and start.name])
        run = _Checkpoints(self._folder / f"{name}.safetensors", title, self.reporter)
        if not run.result.exists():
            self.reporter.note(f"Training: {title}")
            if start:
                weights = {key: each.clone() for key, each in start.network.state_dict().items()}
            else:
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(recipe.seed)
                    weights = encrypted_backbone(keys, pretrained=not from_scratch)
            network = build(keys.network, weights)
            with (
                self.examples(keys, photos.train, augmented=from_scratch) as train,
                self.examples(keys, photos.validation) as validation,
            ):
                FineTuning(network, train, validation, recipe, self.hardware, run).run()
            run.finish(network.state_dict())
        weights = load(run.result.read_bytes())
        seconds = weights.pop("seconds").item()
        network = build(keys.network, weights).to(self.hardware.device)
        return Trained(name, keys, network, seconds, network.set_size(recipe))

    def right_answers(self, model: Trained, photos: list[Surveyed]) -> int:
        def count() -> int:
            with self.examples(model.keys, photos) as examples:
                return self.count_right(model.network, examples, model.set_size)

        return self.once(["right answers", model.name, photos], count)

    def count_right(self, network: TileNetwork, examples: Examples, size: int | None = None) -> int:
        right = 0
        for images in pieces(np.arange(len(examples.labels)), self.hardware.batch):
            found = network.logits(examples.tiles[images], self.hardware, size).argmax(axis=1)
            right += int(np.sum(found == examples.labels[images]))
            self.reporter.progress("Testing", (images[-1] + 1) / len(examples.labels))
        return right

    @contextmanager
    def examples(
        self, keys: Keys, photos: list[Surveyed], *, augmented: bool = False
    ) -> Iterator[Examples]:
        """Encrypted, and kept on disk so that memory stays flat."""
        cipher, tiling = keys.cipher, keys.cipher.tiling

        def row(photo: Surveyed) -> Pixels:
            content = photo_bytes(photo.path)
            return read_for(tiling, content) if augmented else encrypt_photo(cipher, content)

        size, labels = tiling.image_size, np.array(keys.labels(photo.label for photo in photos))
        shape = (size, size, 3) if augmented else (tiling.tiles, tiling.values)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            rows = RowFile(file, shape, np.uint8)
            for number, each in enumerate(in_parallel(row, photos)):
                rows[np.array([number])] = each[None]
                self.reporter.progress("Reading photos", (number + 1) / len(photos))
            yield Examples(Augmented(rows, cipher) if augmented else rows, labels)


class _Checkpoints(Callback):
    """Keeps one training's checkpoint, and its time over all attempts."""

    def __init__(self, result: Path, title: str, reporter: Reporter) -> None:
        self.result = result
        self._title, self._reporter = title, reporter
        self._checkpoint = result.with_suffix(".checkpoint")
        self._started = self._saved = 0.0

    def on_step(self, progress: Progress) -> None:
        self._reporter.progress(self._title, progress.fraction, progress.seconds_left)

    def load_checkpoint(self) -> Weights | None:
        state = load(self._checkpoint.read_bytes()) if self._checkpoint.exists() else None
        self._saved = time.monotonic()
        self._started = self._saved - (state.pop("seconds").item() if state else 0)
        return state

    def wants_checkpoint(self) -> bool:
        return time.monotonic() - self._saved >= CHECKPOINT_SECONDS

    def save_checkpoint(self, checkpoint: Weights) -> None:
        self._write(self._checkpoint, checkpoint)
        self._saved = time.monotonic()

    def finish(self, weights: Weights) -> None:
        self._write(self.result, weights)
        self._checkpoint.unlink(missing_ok=True)

    def _write(self, path: Path, tensors: Weights) -> None:
        seconds = torch.tensor(time.monotonic() - self._started)
        replace_private(path, save(tensors | {"seconds": seconds}))


def digest_of(inputs: Sequence[object]) -> str:
    def plainly(value: Any) -> object:
        return [value.sha256, value.label] if isinstance(value, Surveyed) else value.model_dump()

    return digest(json.dumps(inputs, default=plainly).encode())[:24]


class Augmented:
    """Plain photos, which are varied and then encrypted each time they are read."""

    def __init__(self, photos: RowFile, cipher: Cipher) -> None:
        self._photos, self._cipher = photos, cipher

    def __getitem__(self, images: Indices) -> Pixels:
        # Each epoch has other batches, and a resumed run has the same ones.
        random = np.random.default_rng(images)
        return self._cipher.encrypt(np.stack([_vary(one, random) for one in self._photos[images]]))


def _vary(pixels: Pixels, random: np.random.Generator) -> Pixels:
    """As in Akaya's thesis. Only a local run may: uploaded views would fill mosaic's gaps."""
    image = Image.fromarray(pixels)
    if random.random() < 0.5:
        image = ImageOps.mirror(image)
    image = image.rotate(random.uniform(-35, 35))
    if random.random() < 0.5:
        image = ImageEnhance.Sharpness(image).enhance(2)
    return np.asarray(image)
