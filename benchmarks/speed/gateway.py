"""The gateway beside `predict` on a folder, and what a query costs apart from its network."""

import json
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from benchmarks.speed.bench import SMALL, Bench, compare, seconds

from veilvit_client import Client
from veilvit_owner.data.photo_files import photos_under

CLIENTS, REPEATS = 8, 3


def measure(bench: Bench) -> None:
    folder = bench.subset(bench.flowers, train=1, test=40) / "test"
    photos = [path.read_bytes() for path in photos_under(folder)]
    (invitation := bench.work / "gateway.invite").unlink(missing_ok=True)
    with bench.owner() as owner:
        owner.invite(bench.model(SMALL, "paper"), invitation)
    flags = ("--invite", invitation, "--port=0", "--json")
    with bench.start("client", "serve", *flags, output=True) as gateway:
        url, token = json.loads(gateway.stdout.readline()).values()
        headers = {"Authorization": f"Bearer {token}"}
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:

            def ask(photo: bytes) -> None:
                http.post("/predict", content=photo).raise_for_status()

            ask(photos[0])
            runs = []
            for _ in range(REPEATS):
                with ThreadPoolExecutor(CLIENTS) as pool:
                    through = seconds(lambda: list(pool.map(ask, photos)))
                runs.append(
                    [through, bench.run("client", "predict", "--invite", invitation, folder)]
                )
        gateway.terminate()
    compare("The gateway against predict", "/s", *(len(photos) / np.transpose(runs)))
    _overhead(bench, photos[0], Client(invitation))


def _overhead(bench: Bench, photo: bytes, client: Client) -> None:
    """The server's own metrics say how long the network took."""

    def in_the_network() -> float:
        headers = {"Authorization": f"Bearer {bench.token}"}
        text = httpx.get(f"{bench.url}/metrics", headers=headers, trust_env=False).text
        return float(re.search(r"^veilvit_network_seconds_total (\S+)", text, re.MULTILINE)[1])

    with client:
        tiles, means = client.encrypt(photo)[None], []
        for _ in range(REPEATS):
            before = in_the_network()
            whole = sum(seconds(lambda: client.logits(tiles)) for _ in range(100))
            means.append(10 * (whole - in_the_network() + before))
    print(
        f"HTTP, the database and the client take {statistics.median(means):.1f} ms of a lone query"
    )
