"""`kill -9` at seeded random moments. Pass `--kills 50 -s` to pytest for more."""

import random
import time
from collections import Counter

import psutil
import pytest
import torch
from safetensors.torch import load

from parties import TINY, Party, Server, wait_for, write_photos
from veilvit_owner import Options, Owner

VICTIMS = ("server", "trainer", "owner")
# How long after the start of each phase a kill may come, in seconds.
PHASES = {"upload": 1.5, "training": 2, "publishing": 0.5}

pytestmark = pytest.mark.slow


def phase_of(http):
    reply = http.get("/v1/models/m")
    if reply.status_code == 404:
        return "before"
    job = reply.json()["job"]
    if job is None or job["state"] == "succeeded":
        return "after" if job else "upload"
    assert job["state"] in ("queued", "running"), job
    fraction = job["progress"]["fraction"]
    return "publishing" if fraction == 1 else "training" if fraction else "starting"


def test_work_goes_on_after_every_kill(tmp_path, request):
    kills, chance, tally = request.config.getoption("kills"), random.Random(0), Counter()
    server = Server(tmp_path / "server", lease_seconds=2, checkpoint_seconds=0.5)
    with server.start(), server.http() as http:
        with Owner(server.url, server.token, tmp_path / "home") as owner:
            photos = write_photos(tmp_path / "photos", 16)
            job = owner.train(photos, name="m", options=Options(backbone=TINY), epochs=2).job
        undisturbed, files = load(http.get("/v1/models/m/weights").content), len(server.stored())
        cli = Party("owner", tmp_path, server=server.url, token=server.token, home="home")
        order = ["before", "upload", "starting", "training", "publishing", "after"]
        while tally.total() < kills:
            http.delete("/v1/models/m").raise_for_status()
            command = cli.start("train", "--name=m")
            plan = list(zip(PHASES, chance.sample(VICTIMS, 3), strict=True))
            for phase, victim in plan[: kills - tally.total()]:
                due = order[order.index(phase) :]
                wait_for(lambda due=due: phase_of(http) in due, pause=0.02)
                time.sleep(chance.uniform(0, PHASES[phase]))
                tally[phase_of(http), victim] += 1
                if victim == "trainer":
                    wait_for(lambda: server.trainer().status() != psutil.STATUS_ZOMBIE)
                    server.trainer().kill()
                elif victim == "server":
                    server.process.kill()
                    server.process.wait()
                    server.start()
                else:
                    command.kill()
                    command.communicate()
                    command = cli.start("train", "--name=m")
                served = http.get("/v1/models/m/weights")
                assert served.is_client_error or load(served.content).keys() == undisturbed.keys()
            errors = command.communicate(timeout=300)[1]
            assert command.returncode == 0, errors
            model = http.get("/v1/models/m").json()
            assert [version["number"] for version in model["versions"]] == [1]
            # The kept epoch may be an early one, so the losses vouch for the later steps.
            history = model["job"]["progress"]["history"]
            assert history == [
                pytest.approx(e.model_dump(), abs=1e-6) for e in job.progress.history
            ]
            weights = load(http.get("/v1/models/m/weights").content)
            torch.testing.assert_close(weights, undisturbed, rtol=0, atol=1e-6)
            assert len(server.stored()) == files
        http.delete("/v1/models/m").raise_for_status()
        assert server.stored() == set()
    print(sorted(tally.items()))
