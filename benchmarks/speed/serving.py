"""Queries over HTTP. Photos are decoded beforehand on both sides, and ours are then encrypted."""

import base64
import os
import signal
import socket
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from benchmarks.speed.bench import BASE, SMALL, Bench, baseline, compare, fused_is_faster, seconds
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from veilvit_client import Client
from veilvit_owner import Owner
from veilvit_owner.data.photo_files import photos_under
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import Hardware, choose_hardware
from veilvit_shared.photos.reading import read_for, read_photo
from veilvit_shared.protocol.messages import ModelInfo

CLIENTS, REPEATS, PHOTOS = 8, 3, 150
Ask = Callable[[int], object]  # queries one of the photos, by its number
Woken = Callable[[Callable[[Ask], Any]], Any]  # takes a measurement of a baseline


def throughput(ask: Ask, count: int = 2 * PHOTOS) -> float:
    with ThreadPoolExecutor(CLIENTS) as pool:
        return count / seconds(lambda: list(pool.map(ask, np.arange(count) % PHOTOS)))


def latencies(ask: Ask, count: int = PHOTOS) -> Sequence[float]:
    """The median and the 99th percentile, in milliseconds."""
    return 1000 * np.percentile([seconds(lambda n=n: ask(n)) for n in range(count)], [50, 99])


def measure(bench: Bench) -> None:
    unseen = list(photos_under(bench.flowers / "test"))
    paths = [unseen[n * len(unseen) // PHOTOS] for n in range(PHOTOS)]
    pixels = [read_photo(path, 224) for path in paths]
    names = {(b, s): bench.model(b, s) for b in (SMALL, BASE) for s in SCHEMES}
    peaks = matmul_peaks()
    print(", ".join(f"{name} peak {peak / 1e9:.0f} G operations/s" for name, peak in peaks.items()))
    for backbone in (SMALL, BASE):
        with ExitStack() as stack, bench.owner() as owner:
            ours: dict[str, Ask] = {}
            agreements = {}
            for scheme in SCHEMES:
                client = stack.enter_context(Client(owner.invite(names[backbone, scheme])))
                ready = [read_for(client.invitation.cipher.tiling, path) for path in paths]
                ours[scheme] = lambda n, client=client, ready=ready: client.predict(ready[n])
                agreements[scheme] = _agreement(owner, client, unseen)
                latencies(ours[scheme], 2)
            busy, quick = _best_baselines(stack, backbone, pixels)
            runs = [
                [*(throughput(ours[s]) for s in SCHEMES), busy(throughput)] for _ in range(REPEATS)
            ]
            *our_rates, their_rates = np.transpose(runs)
            for scheme, rates in zip(SCHEMES, our_rates, strict=True):
                model = owner.status(names[backbone, scheme])
                serving = model.versions[-1].serving
                compare(f"{backbone}, {scheme} ({serving})", "/s", rates, their_rates)
                peak = peaks[serving.fastest.partition("+")[0]]
                print(
                    f"  {np.median(rates) * operations(model) / peak:.0%} of the peak; agreement "
                    f"{serving.agreement:.3f} on validation and {agreements[scheme]:.3f} on "
                    f"{len(unseen)} test photos; glances: {serving.glances}"
                )
            waits = np.array([[latencies(ours["paper"]), quick(latencies)] for _ in range(REPEATS)])
            for column, title in enumerate(("median", "99th percentile")):
                compare(f"{backbone}, paper, {title}", "ms", *waits[:, :, column].T)


def matmul_peaks() -> dict[str, float]:
    """Operations a second, on large square matrices."""
    size = 2048
    rows = torch.rand(size, size)
    levels, half = (255 * rows).byte(), rows.bfloat16()
    packed = torch.ops.onednn.qlinear_prepack((64 * rows).char(), None)
    weights = (packed, torch.ones(size), torch.zeros(size, dtype=torch.long), None)
    products = {
        "fp32": lambda: rows @ rows.T,
        "int8": lambda: torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, *weights, 1.0, 0, torch.float32, "none", [], ""
        ),
    }
    if choose_hardware().bf16:
        products["bf16"] = lambda: half @ half.T
    return {n: 2 * size**3 / min(timeit.repeat(p, number=1, repeat=8)) for n, p in products.items()}


def operations(model: ModelInfo) -> float:
    """Those in the matrix products of a query, if glances answer as often as on validation."""
    network, spec = build_network(model.network), model.network

    def on(tiles: int) -> int:
        places = torch.zeros(1, tiles, dtype=torch.long, device="meta")
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, tiles, spec.values, device="meta"), places)
        return counter.get_total_flops()

    total, unclear = 0.0, 1.0
    for glance in model.versions[-1].serving.glances:
        total += unclear * on(glance.tiles)
        unclear = min(unclear, 1 - glance.answered)
    return total + unclear * on(spec.tiles)


def _agreement(owner: Owner, client: Client, photos: list[Path]) -> float:
    """How often the served top class is that of the whole model in fp32."""
    name = client.invitation.model
    with tempfile.TemporaryDirectory() as scratch:
        owner.download(name, file := Path(scratch, "model.safetensors"))
        network = build_network(owner.status(name).network, load_file(file))
        same = 0
        for start in range(0, len(photos), CLIENTS):
            tiles = np.stack([client.encrypt(photo) for photo in photos[start : start + CLIENTS]])
            exact = network.logits(tiles, Hardware(torch.device("cpu"), bf16=False))
            same += np.sum(client.logits(tiles).argmax(axis=1) == exact.argmax(axis=1))
    return same / len(photos)


def _best_baselines(stack: ExitStack, backbone: str, pixels: list[np.ndarray]) -> list[Woken]:
    """LitServe with its best settings for 8 clients, and with those for one."""
    cores, fused, rates = torch.get_num_threads(), fused_is_faster(backbone, "serve"), {}
    for workers, batch in ((1, 8), (cores, 4), (cores, 2), (cores, 1), (1, 1)):
        woken = stack.enter_context(_litserve(backbone, workers, batch, fused, pixels))
        rates[woken] = woken(lambda ask: throughput(ask, PHOTOS))
        print(
            f"  LitServe, {workers} workers, batches of {batch}: {rates[woken]:.1f}/s", flush=True
        )
    return [max(rates, key=rates.__getitem__), woken]  # a lone query wants all threads, and no wait


@contextmanager
def _litserve(
    backbone: str, workers: int, batch: int, fused: bool, pixels: list[np.ndarray]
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
        throughput(ask, CLIENTS)
        result = measurement(ask)
        os.killpg(process.pid, signal.SIGSTOP)
        return result

    with baseline("serve", backbone, port, workers, batch, fused=fused) as process, http:
        try:
            while process.poll() is None and not is_ready():
                time.sleep(0.2)
            yield woken
        finally:
            os.killpg(process.pid, signal.SIGKILL)
