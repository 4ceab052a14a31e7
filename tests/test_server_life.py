"""Starting, stopping and killing the server."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from parties import NETWORK, TINY, Server, wait_for
from veilvit_owner import Options, Owner
from veilvit_server import tables
from veilvit_server.database import Database
from veilvit_server.jobs import JobQueue, LeaseLostError


def test_the_migrations_build_the_tables(tmp_path):
    with Database(tmp_path).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.Base.metadata) == []


def test_a_killed_server_finishes_its_job_and_keeps_its_token(photos, tmp_path):
    server = Server(tmp_path / "server", lease_seconds=5).start()
    try:
        assert server.url.startswith("http://127.0.0.1:")
        with Owner(server.url, server.token, tmp_path / "home") as owner:
            owner.train(photos, name="m", options=Options(backbone=TINY), epochs=8, detach=True)
            wait_for(lambda: owner.status("m").state == "running")
        server.process.kill()
        server.process.wait()
        (server.data / "owner-token").unlink()
        server.start()
        assert not (server.data / "owner-token").exists()
        with Owner(server.url, server.token, tmp_path / "home") as owner:
            assert owner.train(name="m").served
            assert owner.evaluate("m", photos).accuracy == 1
        assert "succeeded" in server.log.read_text()  # here, and not in the orphaned trainer
        assert server.party.run("reset-token").returncode == 0
        for token, status in (
            (server.token, 401),
            ((server.data / "owner-token").read_text(), 200),
        ):
            with server.http(token.strip()) as http:
                assert http.get("/v1/models").status_code == status
    finally:
        server.stop()
    assert server.process.returncode == 0
    assert "Traceback" not in server.log.read_text()


def test_a_silent_trainers_job_passes_on_a_bounded_number_of_times(tmp_path):
    database = Database(tmp_path)
    request = {"recipe": {"epochs": 1}, "shards": {"train": 1, "validation": 1}}
    for row in (
        tables.Owner(id="o", name="o"),
        tables.Model(id="m", owner_id="o", name="m", key_id="k", network=NETWORK, base_file="b"),
        tables.Job(id="j", model_id="m", request=request),
    ):
        with database.writing() as session:
            session.add(row)
    patient, lapsing = JobQueue(database, 1000), JobQueue(database, -1)
    first = patient.claim("cpu")
    assert patient.claim("cpu") is None
    lapsing.renew(first, {})
    assert lapsing.claim("cpu").attempt == 2
    with pytest.raises(LeaseLostError):
        patient.publish(first, "weights", {})
    assert lapsing.claim("cpu").attempt == 3
    assert lapsing.claim("cpu") is None
    with database.reading() as session:
        assert session.get(tables.Job, "j").state == "failed"
        assert session.get(tables.Model, "m").served_file is None
