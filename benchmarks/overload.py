"""Send a server twice what it can answer, and count what comes back.

Usage: python -m benchmarks.overload [MINUTES]

Queries leave on a fixed schedule and are never sent again, so the load does not ease off.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_owner.cli.demo import local_server, write_samples
from veilvit_owner.data.photo_files import photos_under
from veilvit_shared.protocol.inference import encode_query

IMAGES_A_QUERY = 4


async def overload(client: Client, photo: Path, minutes: int, server: psutil.Process) -> None:
    invitation = client.invitation
    tiles = client.encrypt(photo)[None].repeat(IMAGES_A_QUERY, axis=0)
    body, headers = encode_query(tiles, invitation.key_id)
    headers["Authorization"] = f"Bearer {invitation.token}"
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    outcomes, waits = Counter[str](), {200: [], 503: []}
    async with httpx.AsyncClient(timeout=120, limits=limits, trust_env=False) as http:

        async def ask() -> None:
            started, url = time.monotonic(), f"{invitation.server}/v2/models/m/infer"
            try:
                reply = await http.post(url, content=body, headers=headers)
            except httpx.TransportError as error:
                outcomes[type(error).__name__] += 1
            else:
                outcomes[
                    f"{reply.status_code}{' Retry-After' * ('Retry-After' in reply.headers)}"
                ] += 1
                waits.get(reply.status_code, []).append(time.monotonic() - started)

        await ask()
        started = time.monotonic()
        await asyncio.gather(*(ask() for _ in range(64)))
        rate = 2 * 64 / (time.monotonic() - started)
        print(f"Capacity is {rate / 2:.1f} queries of {IMAGES_A_QUERY} images a second", flush=True)
        outcomes.clear()
        started, sent = time.monotonic(), 0
        async with asyncio.TaskGroup() as queries:
            for minute in range(1, minutes + 1):
                while sent < 60 * minute * rate:
                    queries.create_task(ask())
                    sent += 1
                    await asyncio.sleep(started + sent / rate - time.monotonic())
                megabytes = server.memory_info().rss / 2**20
                print(f"Minute {minute}: {megabytes:.0f} MiB, {dict(outcomes)}", flush=True)
    print(f"Sent {sent}: {dict(outcomes)}")
    for status, times in waits.items():
        if times:
            print(f"{status}: median {statistics.median(times):.3f} s, at most {max(times):.3f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, local_server(Path(folder, "server")) as reach:
        [server] = psutil.Process().children()
        write_samples(photos := Path(folder, "photos"))
        with Owner(*reach, Path(folder, "home")) as owner:
            options = Options(backbone="vit_tiny_patch16_224", scheme="paper")
            owner.train(photos, name="m", options=options, epochs=1)
            with Client(owner.invite("m")) as client:
                minutes = int(sys.argv[1]) if len(sys.argv) > 1 else 10
                asyncio.run(overload(client, next(photos_under(photos)), minutes, server))


if __name__ == "__main__":
    main()
