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
from sqlalchemy import make_url

from parties import stopping, wait_for

_DEBIAN_FOLDERS = ":".join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
INITDB = shutil.which("initdb") or shutil.which("initdb", path=_DEBIAN_FOLDERS)
WEED = shutil.which("weed")
PGBOUNCER, NGINX = (
    shutil.which(n) or shutil.which(n, path="/usr/sbin") for n in ("pgbouncer", "nginx")
)


def free_ports(count, below=2**16):
    """SeaweedFS also listens 10,000 above each port that it is given, so it needs low ones."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            ports += [port] * (port < below)
    return ports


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
def pgbouncer(url):
    """In front of that PostgreSQL, lending a connection for one transaction. Yields its URL."""
    [port], theirs = free_ports(1), make_url(url).port
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text('"veilvit" ""')
        Path(folder, "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={theirs}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {folder}/users\npool_mode = transaction\n"
        )
        user = "postgres" if os.getuid() == 0 else None
        with stopping(subprocess.Popen([PGBOUNCER, "-q", f"{folder}/ini"], user=user)):
            wait_for(lambda: is_listening(port))
            yield url.replace(str(theirs), str(port))


def is_listening(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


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
