"""Real processes and sockets for the tests, and generated photos."""

import hashlib
import json
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from veilvit_owner import Reporter

TINY = "vit_tiny_patch16_224"
NETWORK = {
    "architecture": TINY,
    "classes": 2,
    "tiles": 4,
    "positions": "shared",
    "pooling": "mean",
}
COLOURS = {
    "crimson-kestrel": (200, 50, 50),
    "jade-オオカミ": (50, 190, 70),
    "azure-7": (50, 70, 210),
}
EXIF_TEXT = "Taken in ward seventeen"
ROOT = Path(__file__).parents[2]


def write_photos(root, per_class, seed=0, classes=COLOURS, named_by_class=False):
    """Noisy blobs on each class's colour, as JPEGs with telling names and EXIF text."""
    random = np.random.default_rng(seed)
    exif = Image.Exif()
    exif[0x010E] = EXIF_TEXT
    for label, colour in classes.items():
        (root / label).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            blobs = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((256, 240))
            pixels = 0.6 * np.array(colour) + 0.35 * np.asarray(blobs)
            pixels = (pixels + random.normal(0, 12, pixels.shape)).clip(0, 255).astype(np.uint8)
            path = root / label / f"patient-{seed}-{number:03}{label[0] * named_by_class}.jpg"
            Image.fromarray(pixels).save(path, quality=95, exif=exif)
    return root


def clean_environment(**settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("VEILVIT_")}
    return inherited | {f"VEILVIT_{name.upper()}": str(value) for name, value in settings.items()}


class Notes(Reporter):
    def __init__(self):
        self.texts = []
        self.note = self.warn = self.texts.append


class Party:
    """One party's command, run in a folder of its own."""

    def __init__(self, party, folder, **settings):
        self.command = [str(Path(sys.executable).with_name(f"veilvit-{party}"))]
        self.folder, self.environment = folder, clean_environment(**{"home": "own-home"} | settings)
        folder.mkdir(parents=True, exist_ok=True)

    def start(self, *arguments, output=subprocess.PIPE):
        return subprocess.Popen(
            [*self.command, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            text=True,
        )

    def run(self, *arguments):
        process = self.start(*arguments)
        out, err = process.communicate(timeout=600)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json_lines(self, *arguments):
        result = self.run(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def json(self, *arguments):
        [result] = self.json_lines(*arguments)
        return result

    def error(self, *arguments):
        """The one line of a command that must fail."""
        result = self.run(*arguments)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        [line] = result.stderr.splitlines()
        assert line.startswith("Error: ")
        return line


class Server:
    def __init__(self, folder, **settings):
        self.party = Party("server", folder, **settings)
        self.folder, self.data, self.log = folder, folder / "veilvit-data", folder / "server.log"
        self.url = self.token = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self, *arguments):
        """After a stop, on the same port."""
        port = httpx.URL(self.url).port if self.url else 0
        with self.log.open("w") as log:
            self.process = self.party.start("serve", f"--port={port}", *arguments, output=log)
        self.url = wait_for(self._address)[1]
        with suppress(FileNotFoundError):
            self.token = (self.data / "owner-token").read_text().strip()
        return self

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"Serving at (\S+),", self.log.read_text())

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def trainer(self):
        return wait_for(psutil.Process(self.process.pid).children)[0]

    def stored(self):
        return set(self.data.glob("files/*"))

    def http(self, token=None, verify=False):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=verify
        )


@contextmanager
def stopping(process):
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


@contextmanager
def gateway(folder, *arguments):
    """Yields its URL and its token."""
    with stopping(Party("client", folder).start(*arguments, "--json")) as process:
        announced = json.loads(process.stdout.readline() or process.stderr.read())
        yield announced["url"], announced["token"]
    rest = process.communicate()
    assert rest == ("", ""), rest


def put(http, path, content):
    """The checksum takes the place of any {} in `path`."""
    checksum = hashlib.sha256(content).hexdigest()
    headers = {"X-Checksum-SHA256": checksum, **made_for(http, path)}
    return http.put(path.format(checksum), content=content, headers=headers)


def made_for(http, path):
    """The headers of a write to the model at the start of `path`, as it is now."""
    model = http.get("/".join(path.split("/")[:4])).json()
    return {"X-Key-Id": model["key_id"], "X-Revision": str(model["revision"])}


def wait_for(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


@contextmanager
def tcp_server(handle):
    """Calls `handle` with each connection. Yields a URL."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def wiretap(url, cut=None):
    """A relay to `url`. Yields its own URL and every byte that passes, a stream each way.

    While the event `cut` is set, it hangs up on every caller.
    """
    streams = []

    def pump(source, sink):
        streams.append(stream := bytearray())
        with suppress(OSError):
            while chunk := source.recv(2**20):
                stream += chunk
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    def relay(near):
        if cut and cut.is_set():
            return
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as far:
            threading.Thread(target=pump, args=(near, far), daemon=True).start()
            pump(far, near)

    with tcp_server(relay) as tapped:
        yield tapped, streams
