"""Queries over HTTP. Photos are decoded beforehand on both sides, and ours are then encrypted."""

import base64
import itertools
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from benchmarks.speed.bench import SMALL, Bench, baseline, compare, fused_is_faster, seconds
from safetensors.torch import load_file

from veilvit_client import Client, PhotoError
from veilvit_owner import Owner
from veilvit_owner.data.photo_files import photos_under
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.photos.reading import encrypt_photo, read_for, read_photo

CLIENTS, REPEATS, PHOTOS, SECONDS = 8, 3, 150, 5
Ask = Callable[[int], object]  # queries one of the photos, by its number
Woken = Callable[[Callable[[Ask], Any]], Any]  # takes a measurement of a baseline


def throughput(ask: Ask, duration: float = SECONDS) -> float:
    numbers, end = itertools.count(), time.monotonic() + duration

    def keep_asking(_: int) -> None:
        while time.monotonic() < end:
            ask(next(numbers) % PHOTOS)

    with ThreadPoolExecutor(CLIENTS) as pool:
        taken = seconds(lambda: list(pool.map(keep_asking, range(CLIENTS))))
    return next(numbers) / taken


def latencies(ask: Ask, count: int = 100) -> Sequence[float]:
    """The median and the 99th percentile, in milliseconds."""
    return 1000 * np.percentile([seconds(lambda n=n: ask(n)) for n in range(count)], [50, 99])


def measure(bench: Bench) -> None:
    for backbone in bench.backbones:
        sets = [bench.flowers, *bench.others] if backbone == SMALL else [bench.flowers]
        wanted = [(p, s) for p in sets for s in SCHEMES if f"{s}-{p.name}" not in bench.skipped]
        names = {(p, scheme): bench.model(backbone, scheme, p) for p, scheme in wanted}
        with ExitStack() as stack, bench.owner() as owner:
            ours: dict[str, Ask] = {}
            for (photos, _), name in names.items():
                client = stack.enter_context(Client(owner.invite(name), home=bench.work / "home"))
                ready = [read_for(client.invitation.cipher.tiling, path) for path in _some(photos)]
                ours[name] = partial(_ask, client, ready)
                ours[name](0)
            pixels = [read_photo(path, 224) for path in _some(bench.flowers)]
            busy, quick = _best_baselines(stack, backbone, pixels, "timm")
            np.save(sample := bench.work / "pixels.npy", np.stack(pixels[::5]))
            graph = bench.work / f"{backbone}.xml"
            baseline("make", backbone, sample, graph, runtime="openvino").communicate()
            compiled = _best_baselines(stack, str(graph), pixels, "openvino")[0]
            runs = [
                [*map(throughput, ours.values()), busy(throughput), compiled(throughput)]
                for _ in range(REPEATS)
            ]
            *our_rates, in_timm, in_openvino = np.transpose(runs)
            for name, rates in zip(ours, our_rates, strict=True):
                compare(f"{name} ({owner.status(name).served_info.serving})", "/s", rates, in_timm)
                compare("  against OpenVINO's own int8", "/s", rates, in_openvino)
            lone = next(ask for name, ask in ours.items() if "paper" in name)
            waits = np.array([[latencies(lone), quick(latencies)] for _ in range(REPEATS)])
            for column, title in enumerate(("median", "99th percentile")):
                compare(f"{backbone}, paper, {title}", "ms", *waits[:, :, column].T)
            for (photos, _), name in names.items():
                if backbone == SMALL:
                    print(f"{name} agrees with fp32 on {_agreement(owner, name, photos):.3f}")


def _ask(client: Client, ready: list[np.ndarray], number: int) -> None:
    with suppress(PhotoError):
        return client.predict(ready[number])
    return _ask(
        client, ready, number - 1
    )  # one that is refused as part of a burst counts for nothing


def _some(photos: Path) -> list[Path]:
    unseen = list(photos_under(photos / "test"))
    return [unseen[n * len(unseen) // PHOTOS] for n in range(PHOTOS)]


def _agreement(owner: Owner, name: str, photos: Path) -> float:
    """How often the served top class is that of torch in fp32, on test photos."""
    with tempfile.TemporaryDirectory() as scratch, Client(owner.invite(name)) as client:
        owner.download(name, file := Path(scratch, "model.safetensors"))
        model, cipher, same = owner.status(name), client.invitation.cipher, 0
        network = build_network(model.network, load_file(file))
        for path in _some(photos):
            tiles, size = encrypt_photo(cipher, path)[None], model.served_info.serving.set_size
            exact = network.logits(tiles, Hardware(torch.device("cpu"), bf16=False), size)
            same += client.logits(tiles).argmax() == exact.argmax()
    return same / PHOTOS


def _best_baselines(
    stack: ExitStack, model: str, pixels: list[np.ndarray], runtime: str
) -> list[Woken]:
    """LitServe with its best settings for 8 clients, and with those for one."""
    cores, rates = torch.get_num_threads(), {}
    fused = runtime == "timm" and fused_is_faster(model, "serve")
    for setting in ((1, 8), (cores, 4), (cores, 2), (cores, 1), (1, 1)):
        with _litserve(model, *setting, fused, runtime, pixels) as woken:  # all would fill memory
            rates[setting] = woken(throughput)
        print(f"  {runtime}, workers and batch of {setting}: {rates[setting]:.1f}/s", flush=True)
    best = (max(rates, key=rates.__getitem__), (1, 1))  # a lone query wants all threads, at once
    return [stack.enter_context(_litserve(model, *s, fused, runtime, pixels)) for s in best]


@contextmanager
def _litserve(
    backbone: str, workers: int, batch: int, fused: bool, runtime: str, pixels: list[np.ndarray]
) -> Iterator[Woken]:
    """It is paused between measurements, because it polls when idle, which slows all the others."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    bodies = [b'{"pixels": "%s"}' % base64.b64encode(each.tobytes()) for each in pixels]

    def ask(number: int) -> object:
        headers = {"Content-Type": "application/json"}
        return (
            http.post("/predict", content=bodies[number], headers=headers).raise_for_status().json()
        )

    def is_ready() -> bool:
        with suppress(httpx.TransportError):
            return http.get("/health").is_success
        return False

    def woken(measurement: Callable[[Ask], Any]) -> Any:
        os.killpg(process.pid, signal.SIGCONT)
        throughput(ask, 0.1)
        result = measurement(ask)
        os.killpg(process.pid, signal.SIGSTOP)
        return result

    with (
        baseline("serve", backbone, port, workers, batch, fused=fused, runtime=runtime) as process,
        http,
    ):
        try:
            while process.poll() is None and not is_ready():
                time.sleep(0.2)
            yield woken
        finally:
            os.killpg(process.pid, signal.SIGKILL)
