"""One owner floods a server and holds a long job, among idle connections. Another owner uses it.

Usage: python -m benchmarks.overload [SECONDS]

The flood's queries leave on a fixed schedule and are never sent again, so it does not ease off.
"""

import asyncio
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from pathlib import Path

import httpx
import numpy as np
import psutil

from veilvit_client import Client, Invitation, VeilvitError
from veilvit_owner import Options, Owner
from veilvit_owner.cli.demo import local_server, write_samples
from veilvit_shared.protocol.inference import encode_query

IMAGES_A_QUERY, OVERLOAD, IDLE_CONNECTIONS = 4, 4, 500
TILES = np.random.default_rng(0).integers(0, 256, (16, 196, 768), np.uint8)


async def flood(invitation: Invitation, rate: float, seconds: float) -> None:
    body, headers = encode_query(TILES[:IMAGES_A_QUERY], invitation.key_id)
    headers["Authorization"] = f"Bearer {invitation.token}"
    waits, url = defaultdict(list), f"{invitation.server}/v2/models/m/infer"
    limits, idle = httpx.Limits(max_connections=None), deque(maxlen=IDLE_CONNECTIONS)

    async def ask() -> None:
        started = time.monotonic()
        try:
            outcome = (await http.post(url, content=body, headers=headers)).status_code
        except httpx.TransportError as error:
            outcome = type(error).__name__
        waits[outcome].append(time.monotonic() - started)

    async def keep_idle_connections() -> None:
        """The server closes each after ten seconds, so they are renewed sooner."""
        while time.monotonic() < started + seconds:
            while len(idle) < IDLE_CONNECTIONS:
                idle.append(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
            await asyncio.sleep(0.1)
            for _ in range(6):
                idle.popleft().close()

    async with (
        httpx.AsyncClient(timeout=120, limits=limits, trust_env=False) as http,
        asyncio.TaskGroup() as tasks,
    ):
        started = time.monotonic()
        tasks.create_task(keep_idle_connections())
        for sent in range(round(rate * seconds)):
            await asyncio.sleep(started + sent / rate - time.monotonic())
            tasks.create_task(ask())
    for outcome, times in waits.items():
        middle, most = statistics.median(times), max(times)
        print(f"Flood, {outcome}: {len(times)}, median {middle:.3f} s, at most {most:.3f} s")


def run_flood(*arguments: object) -> None:
    asyncio.run(flood(*arguments))


def timed(client: Client, images: int = 1) -> float:
    started = time.monotonic()
    client.logits(TILES[:images])
    return time.monotonic() - started


def main() -> None:
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 120
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(data := Path(folder, "server")) as (url, token),
    ):
        [server] = psutil.Process().children()
        add = [sys.executable, "-m", "veilvit_server", "add-owner", "second", f"--data={data}"]
        tokens = (token, subprocess.check_output(add, text=True).strip())
        write_samples(photos := Path(folder, "photos"))
        for extra in photos.glob("train/*/*-1?.png"):  # ten a class will do
            extra.unlink()
        busy, polite = owners = [Owner(url, each, Path(folder, each[-8:])) for each in tokens]
        for owner in owners:
            owner.train(photos, name="m", options=Options(scheme="paper"), epochs=1)
            while owner.status("m").served_info.preparing:
                time.sleep(1)
        with Client(busy.invite("m")) as own, Client(polite.invite("m"), retry_seconds=0) as other:
            capacity = 16 / min(timed(own, 16) for _ in range(3))
            idle = statistics.median(timed(other) for _ in range(50))
            print(f"Capacity is {capacity:.0f} images a second; a lone query takes {idle:.3f} s")
            busy.train(name="m", epochs=1000, detach=True)
            arguments = (own.invitation, OVERLOAD * capacity / IMAGES_A_QUERY, seconds)
            (
                flooder := multiprocessing.get_context("spawn").Process(
                    target=run_flood, args=arguments
                )
            ).start()
            time.sleep(5)
            polite.train(name="m", epochs=2, detach=True)
            waits, failures, end = [], Counter[str](), time.monotonic() + seconds - 5
            while time.monotonic() < end:
                try:
                    waits.append(timed(other))
                except VeilvitError as error:
                    failures[type(error).__name__] += 1
                time.sleep(0.2)
            flooder.join()
        median = statistics.median(waits)
        print(f"The other owner: {len(waits)} answered, {failures.total()} failed {dict(failures)}")
        print(f"Median {median:.3f} s, which is {median / idle:.1f} times that when idle")
        queued, *later = polite.status("m").job.events
        print(
            f"Their job started after {later[0].time - queued.time:.0f} s"
            if later
            else "Their job waits"
        )
        print(f"The server holds {server.memory_info().rss / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
