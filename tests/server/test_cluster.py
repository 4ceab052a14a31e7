"""Past one machine: PostgreSQL, S3, two API replicas, and trainers alone and under torchrun."""

import re
import subprocess
import sys
import time
from contextlib import suppress

import obstore
import psutil
import pytest
import torch
from safetensors.torch import load

import services
from holdings import assert_holds
from parties import ROOT, TINY, Party, Server, wait_for
from parties import stopping as running
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_shared.errors import TokenError

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not (services.INITDB and services.WEED and services.PGBOUNCER),
    reason="needs PostgreSQL, PgBouncer and seaweedfs",
)
def test_replicas_and_trainers_share_nothing_but_postgresql_and_s3(photos, tmp_path):
    with (
        services.postgresql() as direct,
        services.pgbouncer(direct) as url,
        services.seaweedfs(tmp_path) as (bucket, environment),
    ):
        settings = {"database_url": url, "files_url": "s3://veilvit/files", "lease_seconds": 2}
        settings["checkpoint_seconds"] = 0.5
        first, second = (Server(tmp_path / name, **settings) for name in ("first", "second"))
        hosts = [Party("server", tmp_path / f"host-{n}", **settings) for n in range(2)]
        for party in (first.party, second.party, *hosts):
            party.environment |= environment
        with (
            first.start("--no-trainer"),
            second.start("--no-trainer"),
            running(hosts[0].start("worker", output=None)) as doomed,
            Owner(first.url, first.token, tmp_path / "home") as owner,
        ):
            owner.train(photos, name="m", options=Options(backbone=TINY), epochs=5, detach=True)
            wait_for(lambda: owner.status("m").job.progress.fraction > 0.4)
            doomed.kill()
            with running(hosts[1].start("worker", output=None)):
                events = [event.text for event in owner.train(name="m").job.events]
            assert events[2] == "Its trainer went silent"
            assert events[3].startswith("Resumed from a checkpoint")
            photo = next(photos.glob("test/azure-7/*"))
            with Client(owner.invite("m", server_url=second.url)) as client:
                assert client.predict(photo).label == "azure-7"
                owner.revoke("m", client.invitation.id)
                with pytest.raises(TokenError):
                    client.predict(photo)
            assert len(obstore.list(bucket, "files").collect()) >= 4
            splits = assert_holds(first, owner, "m", photos / "train")
            assert hosts[0].run("backup", "backup").returncode == 0
            erased = next(photos.glob("train/azure-7/*"))
            assert sum(owner.forget("m", erased, detach=True).images.values()) == 23
            assert hosts[0].run("restore", "backup", "--yes", "--keep-tokens").returncode == 0
            assert assert_holds(first, owner, "m", photos / "train") == splits
            obstore.put(bucket, f"files/{'0' * 32}.safetensors", b"unknown to the database")
            assert first.stored() == second.stored() == set()
            owner.delete("m")
            assert obstore.list(bucket, "files").collect() == []


def ranks(agents, rank):
    found = set()
    for child in (child for agent in agents for child in agent.children()):
        with suppress(psutil.Error):
            found |= {child} if child.environ().get("RANK") == rank else set()
    return found


def test_two_torchrun_agents_train_the_same_model_as_one_process_after_a_restart(photos, tmp_path):
    server = Server(tmp_path, precision="fp32", lease_seconds=3)
    server.party.environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    [port] = services.free_ports(1)
    manual = (ROOT / "docs" / "operating.md").read_text()
    flags = re.search(r"torchrun (--nnodes.*?worker)", manual, re.DOTALL)[1].replace("\\\n", "")
    flags = flags.replace("first-host:29400", f"127.0.0.1:{port}").replace(" gpu", " 1")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--local-addr=127.0.0.1",
        *flags.split(),
    ]

    def agent():
        return running(subprocess.Popen(torchrun, cwd=tmp_path, env=server.party.environment))

    with (
        server.start("--no-trainer"),
        server.http() as http,
        Owner(server.url, server.token, tmp_path / "home") as owner,
    ):
        with running(server.party.start("worker", output=None)):
            alone = owner.train(
                photos, name="m", options=Options(backbone=TINY, patch_size=32), epochs=2
            ).job
        with agent() as first, agent() as second:
            owner.train(name="m", epochs=1000, detach=True)
            wait_for(lambda: owner.status("m").job.progress.fraction)
            owner.cancel("m")  # the group must get over this together
            # And then over the keys that a death leaves, with the main process late to return.
            agents = [psutil.Process(each.pid) for each in (first, second)]
            [dead] = ranks(agents, "0")
            dead.kill()
            [late] = wait_for(lambda: ranks(agents, "0") - {dead})
            late.suspend()
            try:
                wait_for(lambda: any(each.net_connections() for each in ranks(agents, "1")))
                time.sleep(1)
            finally:
                late.resume()
            together = owner.train(name="m", epochs=2).job
        one, two = (load(http.get(f"/v1/models/m/weights?version={n}").content) for n in (1, 2))
    assert (alone.hardware, together.hardware) == ("cpu fp32", "cpu fp32 × 2")
    # The kept epoch may be an early one, so the losses vouch for the later steps.
    for mine, theirs in zip(alone.progress.history, together.progress.history, strict=True):
        assert theirs.model_dump() == pytest.approx(mine.model_dump(), abs=1e-4)
    # One step moves a weight by up to 7e-5.
    assert max(float((one[name] - two[name]).abs().mean()) for name in one) < 1e-5
    torch.testing.assert_close(one["head.weight"], two["head.weight"], rtol=0, atol=1e-5)
