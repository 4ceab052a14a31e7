"""What the parts of the benchmark share."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veilvit_owner import Options, Owner
from veilvit_shared.cipher.tiling import Scheme

SMALL, BASE, TINY = (f"vit_{size}_patch16_224" for size in ("small", "base", "tiny"))


@dataclass(frozen=True)
class Bench:
    flowers: Path
    cifar10: Path
    work: Path
    url: str
    token: str
    training_repeats: int = 1
    others: Sequence[Path] = ()  # more photos to serve and train on
    backbones: Sequence[str] = (SMALL, BASE)
    skipped: Sequence[str] = ()  # models not to serve, such as mosaic-flowers

    def owner(self) -> Owner:
        return Owner(self.url, self.token, self.work / "home")

    def start(
        self, party: str, *arguments: object, output: bool = False
    ) -> subprocess.Popen[bytes]:
        settings = {"SERVER": self.url, "TOKEN": self.token, "HOME": str(self.work / "home")}
        settings["PASSPHRASE"] = "only a benchmark"
        return subprocess.Popen(
            [Path(sys.executable).with_name(f"veilvit-{party}"), *map(str, arguments)],
            env=os.environ | {f"VEILVIT_{name}": value for name, value in settings.items()},
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if output else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )

    def run(self, party: str, *arguments: object) -> float:
        """How many seconds a command takes."""
        started = time.perf_counter()
        process = self.start(party, *arguments)
        errors = process.communicate()[1]
        if process.returncode:
            sys.exit(errors.decode())
        return time.perf_counter() - started

    def subset(self, source: Path, **per_class: int) -> Path:
        """The first photos of each class, for each split. Validation is taken from train."""
        root = self.work / "-".join([source.name, *map(str, per_class.values())])
        for split, count in per_class.items():
            for folder in (source / ("test" if split == "test" else "train")).iterdir():
                skipped = per_class["train"] if split == "validation" else 0
                (root / split / folder.name).mkdir(parents=True, exist_ok=True)
                for photo in sorted(folder.iterdir())[skipped : skipped + count]:
                    shutil.copy(photo, root / split / folder.name)
        return root

    def model(self, backbone: str, scheme: Scheme, photos: Path | None = None) -> str:
        """The name of a served model, whose faster form is ready. By default it is of flowers."""
        photos, epochs = photos or self.flowers, None
        name = f"{backbone.split('_')[1]}-{scheme}-{photos.name}"
        if backbone == BASE:  # the whole set would take hours on a processor
            photos, epochs = self.subset(photos, train=20, test=1), 1
        with self.owner() as owner:
            options = Options(backbone=backbone, scheme=scheme)
            owner.train(
                None if owner.home.has(name) else photos, name=name, options=options, epochs=epochs
            )
            while owner.status(name).served_info.preparing:
                time.sleep(1)
        return name


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(
    what: str, unit: str, ours: Sequence[float], theirs: Sequence[float], *, invert: bool = False
) -> None:
    """Print the medians, and the ratios of runs that were made side by side."""
    ratios = [b / a if invert else a / b for a, b in zip(ours, theirs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one run"
    print(
        f"{what:52} {statistics.median(ours):7.1f} against {statistics.median(theirs):7.1f} "
        f"{unit:4} {statistics.median(ratios):5.2f}× ({spread})",
        flush=True,
    )


def baseline(
    *arguments: object, fused: bool = True, runtime: str = "timm"
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", f"benchmarks.speed.plain_{runtime}", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "TIMM_FUSED_ATTN": f"{fused:d}"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, start_new_session=True
    )


def fused_is_faster(backbone: str, work: Literal["serve", "train"]) -> bool:
    """Which of timm's two forms of attention the baseline should take on this machine."""
    plain, fused = map(float, baseline("time", backbone, work).communicate()[0].split())
    print(f"  timm's attention: {1000 * plain:.0f} ms a batch unfused, {1000 * fused:.0f} ms fused")
    return fused < plain
