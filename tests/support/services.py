"""A real PostgreSQL and a real S3 server on loopback, where they are installed."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import obstore
from obstore.store import S3Store

from parties import wait_for

_DEBIAN_FOLDERS = ":".join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
INITDB = shutil.which("initdb") or shutil.which("initdb", path=_DEBIAN_FOLDERS)
WEED = shutil.which("weed")


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def postgresql():
    """Yields its URL."""
    [port], user = free_ports(1), "postgres" if os.getuid() == 0 else None  # it won't run as root
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [
                Path(INITDB).resolve().with_name(program),
                f"--pgdata={folder}/db",
                *arguments,
            ]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        run("initdb", "--username=veilvit", "--auth=trust", "--no-sync", "--encoding=UTF8")
        run(
            "pg_ctl",
            "start",
            f"--log={folder}/log",
            f"--options=-h 127.0.0.1 -p {port} -k {folder}",
        )
        try:
            yield f"postgresql://veilvit@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@contextmanager
def seaweedfs(folder):
    """Yields a bucket, and the environment that reaches it."""
    flags = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    keys = {"AWS_ACCESS_KEY_ID": "veilvit", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = keys | {
        "AWS_ENDPOINT": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
    }
    command = [WEED, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=40"]
    command += [
        "-master.peers=none",
        "-s3.port.iceberg=0",
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    bucket = S3Store(
        "veilvit",
        config={name.lower(): value for name, value in environment.items() if "HTTP" not in name},
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )

    def is_ready():
        with suppress(obstore.exceptions.BaseError, FileNotFoundError):
            obstore.put(bucket, "ready", b"yes")  # an administrator's first write makes the bucket
            obstore.delete(bucket, "ready")
            return True

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, env=os.environ | keys, cwd=folder, stdout=log, stderr=log
        )
    try:
        wait_for(lambda: process.poll() is not None or is_ready(), pause=0.5)
        assert process.poll() is None, (folder / "log").read_text()
        yield bucket, environment
    finally:
        process.kill()
        process.wait()
