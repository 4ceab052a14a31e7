"""Starting and stopping the server, and what goes wrong while it runs."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from safetensors.torch import load, save
from sqlalchemy import update

from parties import NETWORK, TINY, Server, put, wait_for
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_server.settings import Settings
from veilvit_server.store import tables
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files
from veilvit_server.store.jobs import JobQueue, LeaseLostError
from veilvit_server.worker.janitor import tidy
from veilvit_shared.errors import TrainingError
from veilvit_shared.nn.hardware import processor
from veilvit_shared.protocol.inference import encode_query
from veilvit_shared.protocol.messages import Progress, Serving

JOB = {"recipe": {"epochs": 1}, "shards": {"train": 1, "validation": 1}}


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    """A folder that is a file system of its own, where this user may mount one."""
    folder = tmp_path_factory.mktemp("disk")
    mount = ["mount", "-t", "tmpfs", "-o", "size=600m", "tmpfs", folder]
    mounted = subprocess.run(mount, capture_output=True).returncode == 0
    yield folder
    if mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def server(small_disk):
    with Server(small_disk, checkpoint_seconds=1).start() as running:
        yield running


@pytest.fixture(scope="module")
def owner(server, photos, tmp_path_factory):
    with Owner(server.url, server.token, tmp_path_factory.mktemp("home")) as owner:
        owner.train(photos, name="m", options=Options(backbone=TINY), epochs=1)
        wait_for(lambda: not owner.status("m").served_info.preparing)
        yield owner


@pytest.fixture(scope="module")
def still_answers(owner, photos):
    before = owner.evaluate("m", photos).accuracy_by_class
    return lambda: owner.evaluate("m", photos).accuracy_by_class == before


@pytest.mark.skipif(not processor().int8, reason="int8 needs an x86 processor")
def test_a_version_answers_before_and_after_its_faster_form_is_prepared(server, owner, photos):
    with Database(Settings(data=server.data)).writing() as session:
        version = session.query(tables.Version).one()
        version.serving = {"set_size": version.serving["set_size"]}
        version.int8_file, version.prepare_after = None, time.time() + 1000
    with Client(owner.invite("m")) as client:
        tiles = client.encrypt(next(photos.rglob("*.jpg")))[None]
        exact = client.logits(tiles)
        assert owner.status("m").served_info.preparing
        with Database(Settings(data=server.data)).writing() as session:
            session.execute(update(tables.Version).values(prepare_after=0))  # its trainer has died
        wait_for(lambda: not owner.status("m").served_info.preparing)
        assert owner.status("m").served_info.serving.precision != "fp32"
        wait_for(lambda: client.logits(tiles).tolist() != exact.tolist())
        assert client.logits(tiles).argmax() == exact.argmax()


def test_a_loss_that_is_not_finite_fails_only_its_job(server, owner, still_answers):
    database = Database(Settings(data=server.data))
    with database.reading() as session:
        base = server.data / "files" / f"{session.query(tables.Model).one().base_file}.safetensors"
    sound = base.read_bytes()
    base.write_bytes(save({name: 1e30 * tensor for name, tensor in load(sound).items()}))
    try:
        with pytest.raises(TrainingError, match="finite number"):
            owner.train(name="m", epochs=2)
    finally:
        base.write_bytes(sound)
    assert still_answers()


def test_a_trainer_out_of_memory_fails_only_its_job(server, owner, still_answers):
    trainer = server.trainer()
    trainer.kill()  # a new one holds no memory from earlier jobs
    wait_for(lambda: server.log.read_text().count("Trainer ready") == 2)
    trainer = server.trainer()
    unlimited = trainer.rlimit(psutil.RLIMIT_DATA)
    trainer.rlimit(psutil.RLIMIT_DATA, (trainer.memory_info().data + 60 * 2**20, unlimited[1]))
    with pytest.raises(TrainingError, match="out of memory"):
        owner.train(name="m", epochs=2)
    server.trainer().rlimit(psutil.RLIMIT_DATA, unlimited)
    assert still_answers()


def test_a_full_disk_fails_only_the_job_or_upload(server, owner, still_answers, small_disk):
    if not small_disk.is_mount():
        pytest.skip("this user can't mount a small disk")
    filler, files = small_disk / "filler", server.stored()
    with filler.open("wb") as file, server.http() as http:
        os.posix_fallocate(file.fileno(), 0, psutil.disk_usage(small_disk).free - 6 * 2**20)
        with pytest.raises(TrainingError, match="disk is full"):
            owner.train(name="m", epochs=2)
        assert put(http, "/v1/models/m/shards/{}", bytes(2**23)).status_code == 507
        assert still_answers()
    filler.unlink()
    assert server.stored() == files


def test_an_abandoned_upload_is_cleared(server, owner, photos, tmp_path):
    files = server.stored()
    owner.upload(photos, name="forgotten", options=Options(backbone=TINY, scheme="paper"))
    settings = Settings(data=server.data)
    stored = Files(Database(settings), settings)
    tidy(stored, settings)
    assert server.stored() > files
    with stored.database.writing() as session:
        session.execute(update(tables.Model).values(touched=time.time() - 8 * 24 * 3600))
    tidy(stored, settings)
    assert server.stored() == files
    assert [model.name for model in owner.models()] == ["m"]


def test_a_stop_answers_what_is_waiting_and_the_job_resumes(server, owner, photos):
    def is_due(job):
        return len(server.stored()) > len(files) and job.progress.fraction > 0

    files = server.stored()
    owner.train(name="m", epochs=12, detach=True)
    wait_for(lambda: is_due(owner.status("m").job))
    with Client(owner.invite("m")) as client, server.http() as http, ThreadPoolExecutor(1) as pool:
        tiles = client.encrypt(next(photos.rglob("*.jpg")))[None].repeat(64, axis=0)
        body, headers = encode_query(tiles, client.invitation.key_id)
        reply = pool.submit(http.post, "/v2/models/m/infer", content=body, headers=headers)
        wait_for(
            lambda: reply.done() or "waiting_images 0" not in http.get("/metrics").text, pause=0
        )
        server.stop()
        assert (reply.result().status_code, server.process.returncode) == (200, 0)
    assert "Traceback" not in server.log.read_text().rpartition("Job started")[2]
    (server.data / "owner-token").unlink()
    server.start()
    assert not (server.data / "owner-token").exists()
    events = [event.text.split(" on ")[0] for event in owner.train(name="m").job.events]
    assert events[:4] == [
        "Queued",
        "Started",
        "Its trainer was stopped",
        "Resumed from a checkpoint",
    ]
    replaced = server.party.run("reset-token").stdout.strip()
    for token, status in ((server.token, 401), (replaced, 200)):
        with server.http(token) as http:
            assert http.get("/v1/models").status_code == status


def test_the_migrations_build_the_tables(tmp_path):
    with Database(Settings(data=tmp_path)).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.Base.metadata) == []


@pytest.fixture
def queue(tmp_path):
    settings = Settings(data=tmp_path, lease_seconds=1000, kept_versions=2)
    files = Files(Database(settings), settings)
    for row in (
        tables.Owner(id="o", name="o"),
        tables.Model(id="m", owner_id="o", name="m", key_id="k", network=NETWORK, base_file="b"),
        tables.Job(id="j", model_id="m", request=JOB),
    ):
        with files.database.writing() as session:
            session.add(row)
    queue = JobQueue(files, settings)

    def change_job(**values):
        with files.database.writing() as session:
            session.execute(update(tables.Job).values(**values))

    def publish(lease):
        for file in (made := [tmp_path / "weights", tmp_path / "familiarity"]):
            file.write_bytes(b"tensors")
        queue.publish(lease, *made, Progress(), Serving(), 1)

    queue.change_job, queue.publish_any, queue.database = change_job, publish, files.database
    return queue


def test_a_silent_trainers_job_passes_on_a_bounded_number_of_times(queue, tmp_path):
    first = queue.claim("cpu")
    assert queue.claim("cpu") is None
    for _ in range(2):
        queue.change_job(lease_ends=0)
        assert queue.claim("cpu").job_id == "j"
        with pytest.raises(LeaseLostError):
            queue.publish_any(first)
    queue.change_job(lease_ends=0)
    assert queue.claim("cpu") is None
    assert list(tmp_path.glob("files/*")) == []
    with queue.database.reading() as session:
        assert "died 3 times" in session.get(tables.Job, "j").error
        assert session.get(tables.Model, "m").served_version is None


def test_only_the_latest_versions_are_kept(queue, tmp_path):
    for _ in range(4):
        queue.change_job(state="queued")
        queue.publish_any(queue.claim("cpu"))
    with queue.database.reading() as session:
        assert sorted(version.number for version in session.query(tables.Version)) == [3, 4]
    assert len(list(tmp_path.glob("files/*"))) == 4
