"""What it takes to relabel, add and erase a few photos, in a small set and in a large one."""

import os
import shutil
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
from benchmarks.speed.bench import TINY, Bench

_CHANGED = 10


def measure(bench: Bench) -> None:
    every = sorted(p for root in (bench.flowers, bench.cifar10) for p in root.glob("*/*/*"))
    for photos in (every[::40], every):
        print(f"{len(photos):,} photos: seconds, and bytes sent")
        with _counting(bench.url) as (url, sent):
            _steps(replace(bench, url=url), photos, sent)


def _steps(bench: Bench, photos: list[Path], sent: list[int]) -> None:
    folder, later = bench.work / "changing", bench.work / "later"

    def step(title: str, party: str, *arguments: object) -> None:
        sent.clear()
        print(f"  {title:24} {bench.run(party, *arguments):7.1f} {sum(sent):16,}", flush=True)

    def change(title: str, *arguments: object) -> None:
        step(title, "owner", *arguments, "--detach")
        bench.run("owner", "cancel", "changing")  # training is measured elsewhere

    for photo in photos:
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / photo.parent.name / f"{photo.parents[1].name}-{photo.name}")
    files = sorted(folder.glob("*/*"))
    spread = files[:: len(files) // (3 * _CHANGED)]
    moved, held_back, erased = (spread[kind::3][:_CHANGED] for kind in range(3))
    for photo in held_back:
        os.renames(photo, later / photo.relative_to(folder))
    name, backbone = "--name=changing", f"--backbone={TINY}"
    step("upload", "owner", "upload", folder, name, backbone, "--scheme=paper")
    for photo in moved:
        other = next(each for each in folder.iterdir() if each != photo.parent)
        photo.rename(other / f"moved-{photo.parent.name}-{photo.name}")
    change(f"sync, relabelling {_CHANGED}", "sync", folder, name, "--yes")
    change(f"add {_CHANGED}", "add", later, name)
    change(f"forget {_CHANGED}", "forget", "changing", *erased)
    step("backup", "server", "backup", "backup", "--data=server")
    step("restore", "server", "restore", "backup", "--data=restored")
    bench.run("owner", "delete", "changing")
    for made in (folder, later, bench.work / "backup", bench.work / "restored"):
        shutil.rmtree(made)


@contextmanager
def _counting(url: str) -> Iterator[tuple[str, list[int]]]:
    """A relay to the server. Yields its address, and the sizes of what it has passed on."""
    sent: list[int] = []

    def pump(source: socket.socket, sink: socket.socket, sizes: list[int]) -> None:
        with suppress(OSError):
            while chunk := source.recv(2**20):
                sizes.append(len(chunk))
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port or 80)) as far:
                for end in (far, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(far, self.request, []), daemon=True).start()
                pump(self.request, far, sent)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_address[1]}", sent
        relay.shutdown()
