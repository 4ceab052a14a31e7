"""The compose files, as Compose reads them, with their services' own commands run as processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import psycopg
import pytest
import trustme
from huggingface_hub import constants

import services
from parties import ROOT, TINY, stopping, wait_for
from veilvit_owner import Options, Owner
from veilvit_server.settings import Settings

COMPOSE = shutil.which("docker-compose")
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
FOLDERS = ("data", "keys", "tls", "gateway", "handover")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not COMPOSE, reason="needs docker-compose")]


def read(*variants, **environment):
    files = [f"--file=docker-compose{variant}.yml" for variant in variants]
    command = [COMPOSE, *files, "--profile=demo", "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]


class Host:
    """Stands in for the containers: their folders, ports and names become this machine's."""

    def __init__(self, folder, ports=None):
        self.folder = folder
        numbers = ("8420", "8430", "8333", "9333", "8080", "8888")
        self.ports = dict(
            zip(numbers, services.free_ports(len(numbers), below=55_000), strict=True)
        ) | (ports or {})
        for name in FOLDERS:
            (folder / name).mkdir(exist_ok=True)

    def local(self, text):
        text = re.sub(
            r"0\.0\.0\.0|(?<=@)postgres|(?<=//)(bucket|server)",
            "127.0.0.1",
            text.replace("$$", "$"),
        )
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)
        return re.sub(rf"(?<![\w/])/({'|'.join(FOLDERS)})\b", rf"{self.folder}/\1", text)

    def start(self, service, command=None, **options):
        command = command or [*(service.get("entrypoint") or []), *(service.get("command") or [])]
        given = {name: value for name, value in service.get("environment", {}).items() if value}
        given = {
            name: self.local(value) for name, value in ({"VEILVIT_DATA": "/data"} | given).items()
        }
        environment = given | {"PATH": PATH, "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            list(map(self.local, command)), env=environment, cwd=self.folder, **options
        )

    def wait_until_healthy(self, service, process):
        kind, *test = service["healthcheck"]["test"]
        command = ["sh", "-c", *test] if kind == "CMD-SHELL" else test

        def is_healthy():
            assert process.poll() is None
            return self.start(service, command, stderr=subprocess.DEVNULL).wait() == 0

        wait_for(is_healthy, pause=1)


def write_pair(folder):
    pair = (authority := trustme.CA()).issue_cert("127.0.0.1")
    pair.private_key_pem.write_to_path(folder / "key.pem")
    pair.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    return authority


def test_the_server_is_on_loopback_and_sees_no_volume_that_another_party_writes():
    found = read("")
    mounts = {
        n: {(v["source"], v.get("read_only")) for v in s["volumes"]} for n, s in found.items()
    }
    assert [port["host_ip"] for port in found["server"]["ports"]] == ["127.0.0.1"]
    assert (mounts["server"], mounts["client"]) == ({("server-data", None)}, {("handover", True)})
    assert ("server-data", True) in mounts["owner"]


def test_settings_reach_replicas_and_trainers_and_the_gpu_only_trainers():
    names = [f"VEILVIT_{name.upper()}" for name in Settings.model_fields if name != "data"]
    given = dict.fromkeys([*names, "AWS_ALLOW_HTTP", "AWS_SESSION_TOKEN"], "given")
    found = read("", ".cluster", ".cluster-gpu", **given)
    for name, has_gpu in (("server", False), ("trainer", True)):
        assert given.items() <= found[name]["environment"].items()
        assert ("nvidia" in json.dumps(found[name]["deploy"])) == has_gpu
    assert "ports" not in found["trainer"]


def test_the_server_is_healthy_with_tls(tmp_path):
    host, service = Host(tmp_path), read("", ".tls")["server"]
    write_pair(tmp_path / "tls")
    with stopping(host.start(service)) as server:
        host.wait_until_healthy(service, server)
        url = f"https://127.0.0.1:{host.ports['8420']}/v2"
        assert httpx.get(url, verify=False, trust_env=False).status_code == 401


def test_the_demo_runs_to_its_end(tmp_path):
    host, found = Host(tmp_path), read("", VEILVIT_PRECISION="fp32")
    for name in ("owner", "client"):  # in place of the image's own settings, and of its cache
        found[name]["environment"] |= {"VEILVIT_HOME": "/keys", "HF_HOME": constants.HF_HOME}
        found[name]["environment"] |= {n: v for n, v in os.environ.items() if "HF_HUB" in n}
    script = found["owner"]["command"]
    script[-1] = script[-1].replace("--epochs 3", "--epochs 1")  # to save time
    with stopping(host.start(found["server"])) as server:
        host.wait_until_healthy(found["server"], server)
        assert host.start(found["owner"]).wait() == 0
        client = host.start(found["client"], stdout=subprocess.PIPE, text=True)
        answers = client.communicate()[0]
    assert (client.returncode, answers.count("-00.png")) == (0, 12)


@pytest.mark.skipif(
    not (services.INITDB and services.WEED), reason="needs PostgreSQL and seaweedfs"
)
def test_the_cluster_starts_whole_with_no_settings_and_a_gateway_uses_it(tmp_path, photos):
    found = read("", ".cluster")
    with services.postgresql() as url, ExitStack() as running:
        with psycopg.connect(url, autocommit=True) as admin:  # as the image does for its user
            admin.execute(f"CREATE DATABASE {found['postgres']['environment']['POSTGRES_USER']}")
        host = Host(tmp_path, {"5432": httpx.URL(url).port})
        assert host.start(found["passwords"]).wait() == 0
        for name in ("bucket", "server"):
            process = running.enter_context(
                stopping(host.start(found[name], stderr=subprocess.DEVNULL))
            )
            running.callback(process.kill)
            host.wait_until_healthy(found[name], process)
        running.enter_context(stopping(host.start(found["trainer"])))
        token = (tmp_path / "data" / "owner-token").read_text().strip()
        with Owner(f"http://127.0.0.1:{host.ports['8420']}", token, tmp_path / "home") as owner:
            options = Options(backbone=TINY, scheme="paper", patch_size=32)
            owner.train(photos, name="m", options=options, epochs=1)
            owner.invite("m", tmp_path / "gateway" / "invitation")
        write_pair(tmp_path / "gateway")
        [service] = read(".gateway", VEILVIT_GATEWAY_TOKEN=(secret := "s" * 24)).values()
        gateway = running.enter_context(stopping(host.start(service, stdout=subprocess.PIPE)))
        assert secret.encode() not in gateway.stdout.readline()
        reply = httpx.post(
            f"https://127.0.0.1:{host.ports['8430']}/predict",
            content=next(photos.glob("test/azure-7/*")).read_bytes(),
            headers={"Authorization": f"Bearer {secret}"},
            verify=False,
            trust_env=False,
            timeout=60,
        )
        assert reply.json()["label"] == "azure-7"
