"""What `train` would send, worked out with no server and under throw-away keys."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from PIL import Image

from veilvit_owner.audit.template import refuse_shared_layout
from veilvit_owner.data.datasets import Photos, find_dataset
from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.preparation import choose
from veilvit_shared.errors import InputError
from veilvit_shared.nn.architectures import weights_bytes
from veilvit_shared.photos.pictures import sheet
from veilvit_shared.terminal import abridged

_PICTURE_ROWS = 4


@dataclass(frozen=True)
class DryRun:
    counts: dict[str, dict[str, int]]  # by class, then by split
    problems: list[str]  # with three examples of each kind
    all_problems: list[str]
    upload_bytes: int
    picture: Image.Image
    notes: list[str]  # how the photos were read


class _Recorder(Reporter):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.shown: list[str] = []
        self.all: list[str] = []
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._reporter.note(text)

    def warn(self, text: str) -> None:
        self.warn_of_each([text])

    def warn_of_each(self, texts: Iterable[str]) -> None:
        self.shown += abridged(listed := list(texts))
        self.all += listed

    def progress(self, task: str, fraction: float, seconds_left: float | None = None) -> None:
        self._reporter.progress(task, fraction, seconds_left)


def dry_run(
    photos: Photos, options: Options | None = None, reporter: Reporter | None = None
) -> DryRun:
    """What `photos` and `options` would send, or their InputError.

    `reporter` gets notes and progress, and the problems that led up to an error.
    """
    recorder = _Recorder(reporter := reporter or Reporter())
    try:
        return _preview(photos, options or Options(), recorder)
    except InputError:
        for text in recorder.shown:
            reporter.warn(text)
        raise


def _preview(photos: Photos, options: Options, recorder: _Recorder) -> DryRun:
    dataset = find_dataset(photos, recorder)
    keys, selection = choose(dataset, options, None, recorder)
    cipher, tiling = keys.cipher, keys.cipher.tiling
    if cipher.warning:
        recorder.warn(cipher.warning)
    sizes = {str(split): Counter(p.label for p in each) for split, each in selection.items()}
    sent = sum(size.total() for size in sizes.values())
    sizes["test"] = Counter(photo.label for photo in dataset.splits.get("test", []))
    train = sorted(Labelled(photo.path, photo.label) for photo in selection["train"])
    if options.refuses_shared_layout:
        refuse_shared_layout(train, tiling, recorder)
    shown = draw_sample(train, _PICTURE_ROWS, tiling, recorder).pixels
    encrypted = cipher.encrypt(shown)
    # A server that tries gets the key, so the picture must not stop at the noise.
    recovered = cipher.decrypt(encrypted)
    columns = {"Photo": shown, "Sent": tiling.paste(encrypted), "With the key recovered": recovered}
    return DryRun(
        counts={c: {split: size[c] for split, size in sizes.items()} for c in sorted(keys.classes)},
        problems=recorder.shown,
        all_problems=recorder.all,
        upload_bytes=weights_bytes(keys.network) + sent * tiling.tiles * tiling.values,
        picture=sheet({title: list(pictures) for title, pictures in columns.items()}),
        notes=recorder.notes,
    )
