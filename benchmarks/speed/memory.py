"""Peak memory with ten times the images. A small backbone leaves growth nowhere to hide."""

import dataclasses
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from benchmarks.speed.bench import TINY, Bench, compare

from veilvit_owner.cli.demo import local_server


def measure(bench: Bench) -> None:
    usual, tenfold = (_peaks(bench, bench.subset(bench.cifar10, train=n)) for n in (60, 600))
    for party in usual:
        compare(f"{party}, 6,000 images against 600", "MiB", [tenfold[party]], [usual[party]])


def _peaks(bench: Bench, photos: Path) -> dict[str, float]:
    earlier = set(psutil.Process().children())
    with tempfile.TemporaryDirectory() as work, local_server(Path(work, "server")) as (url, token):
        [api] = set(psutil.Process().children()) - earlier
        fresh = dataclasses.replace(bench, work=Path(work), url=url, token=token)
        flags = ("--name=m", "--scheme=paper", f"--backbone={TINY}", "--epochs=1")
        owner = fresh.start("owner", "train", photos, *flags)
        watched = {"Owner": psutil.Process(owner.pid), "API": api, "Trainer": api.children()[0]}
        peaks = dict.fromkeys(watched, 0.0)
        while owner.poll() is None:
            for party, process in watched.items():
                with suppress(psutil.NoSuchProcess):
                    peaks[party] = max(peaks[party], process.memory_info().rss / 2**20)
            time.sleep(0.02)
        assert owner.returncode == 0, owner.communicate()[1]
    return peaks
