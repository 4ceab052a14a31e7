"""One caller must not be able to stop the others."""

import json
import socket
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pytest
import torch
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from parties import NETWORK, TINY, Server, wait_for
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_server.serving.engine import Engine
from veilvit_server.settings import Settings
from veilvit_server.store import files as files_module
from veilvit_server.store import tables
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files
from veilvit_server.store.shards import check_shard
from veilvit_shared import rates
from veilvit_shared.errors import BusyError, RateError, RefusedError
from veilvit_shared.nn.architectures import weights_problem
from veilvit_shared.protocol import inference
from veilvit_shared.protocol.messages import NetworkSpec

SPEC = NetworkSpec(**NETWORK)
QUERY = b'{"inputs": [{"name": "tiles", "datatype": "UINT8", "shape": [1, 2, 3], "data": %s}]}'


def parse(body):
    query, values = inference.split_body(body, None, inference.Query)
    return inference.read_tensor(query.inputs[0], values, "tiles", "UINT8")


def peak_memory(work):
    tracemalloc.start()
    try:
        with suppress(ValueError):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unit", [b"[],", b"[", b"{},", b'"",', b"0,", b"9", b'"data":['])
def test_a_query_takes_a_few_times_its_size_whatever_it_holds(unit):
    body = QUERY % (b"[" + unit * (2**20 // len(unit)) + b"0]")
    assert peak_memory(lambda: parse(body)) < 8 * len(body)
    with pytest.raises(ValueError, match=r"array of numbers|JSON is over|needs 6 values"):
        parse(body)


@given(st.integers(0, 2**31), st.integers(1, 40_000), st.sampled_from([None, 1]))
def test_json_numbers_come_through_in_any_layout(seed, count, indent):
    tiles = np.random.default_rng(seed).integers(0, 256, (1, 2, count // 8 + 1), np.uint8)
    tensor = {"data": tiles.tolist(), "name": "tiles", "datatype": "UINT8", "shape": tiles.shape}
    body = json.dumps({"id": '"data": [1]', "inputs": [tensor]}, indent=indent).encode()
    np.testing.assert_array_equal(parse(body), tiles)


def mutated(sound):
    splices = st.tuples(
        st.integers(0, 200),
        st.integers(0, 4),
        st.sampled_from([b"[", b'"', b"9" * 12, b"-", b"\xff", b"", b"1e999"])
        | st.binary(max_size=8),
    )

    def apply(changes):
        content = bytearray(sound)
        for start, length, new in changes:
            content[start : start + length] = new
        return bytes(content)

    return st.lists(splices, min_size=1, max_size=4).map(apply)


@settings(max_examples=300)
@given(mutated(QUERY % b"[[1, 2, 3], [4, 5, 6]]"))
def test_a_fuzzed_query_is_read_or_refused_in_little_memory(body):
    assert peak_memory(lambda: parse(body)) < 2**20


@settings(max_examples=150)
@given(mutated(save({"tiles": np.zeros((1, 4, 768), np.uint8), "labels": np.zeros(1, np.int64)})))
def test_a_fuzzed_file_is_read_or_refused_in_little_memory(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed").write_bytes(content)
    before = psutil.Process().memory_info().rss
    with suppress(RefusedError):
        assert check_shard(SPEC, path).images == 1
    assert weights_problem(SPEC, path)
    assert psutil.Process().memory_info().rss < before + 2**26


def test_the_rate_limit_forgets_callers_whose_allowance_is_full(monkeypatch):
    limit, now = rates.RateLimit(1), time.monotonic()
    for caller in "aab":
        limit.admit(caller)
    with pytest.raises(RateError):
        limit.admit("a")
    monkeypatch.setattr(rates.time, "monotonic", lambda: now + 60)
    limit.admit("c")
    assert len(limit) == 1


def test_a_reservation_lasts_only_while_its_process_renews_it(tmp_path, monkeypatch):
    monkeypatch.setattr(files_module, "_RESERVED_SECONDS", 1)
    files = Files(Database(settings := Settings(data=tmp_path)), settings)
    for row in (
        tables.Owner(id="o", name="o"),
        tables.Model(id="m", owner_id="o", name="m", key_id="k", network={}),
    ):
        with files.database.writing() as session:
            session.add(row)

    def due(file):
        files.purge()
        with files.database.reading() as session:
            return (row := session.get(tables.File, file)) and row.remove_after

    with files.reserved("m", 9) as file:
        first = due(file)
        wait_for(lambda: time.time() > first)
        assert due(file) > first
    wait_for(lambda: due(file) is None)


def test_the_engine_shares_its_time_bounds_the_wait_and_drops_what_is_cancelled():
    engine, order, go = Engine(None, Settings(queue_seconds=0.1)), [], threading.Event()

    def runner(tiles, lane):
        go.wait()
        time.sleep(0.01)
        order.extend(tiles[:, 0].tolist())
        return {"logits": tiles}

    def ask(owner, count, mark):
        return engine.submit(owner, runner, np.full((count, 1), mark))

    go.set()
    ask("busy", 1, 0).result()
    go.clear()
    flood, gone = ask("busy", 64, 1), ask("gone", 9, 3)
    with pytest.raises(BusyError):
        ask("busy", 1, 1)
    polite = ask("polite", 1, 2)
    gone.cancel()
    go.set()
    assert (polite.result()["logits"].tolist(), len(flood.result()["logits"])) == ([[2]], 64)
    engine.close()
    assert (order.index(2) < 6, order.count(3) <= 1) == (True, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has one lane")
def test_no_owner_waits_for_anothers_images_to_finish():
    engine, lanes, go = Engine(None, Settings()), [], threading.Event()

    def stuck(tiles, lane):
        lanes.append(lane)
        go.wait()
        return {"logits": tiles}

    flood = engine.submit("busy", stuck, np.zeros((2 * torch.get_num_threads() + 1, 1)))
    try:
        wait_for(lambda: len(lanes) >= torch.get_num_threads())
        polite = engine.submit("polite", lambda _, lane: {"lane": [lane]}, np.zeros((1, 1)))
        assert polite.result(timeout=30)["lane"].tolist() == ["spare"]
    finally:
        go.set()
    flood.result()
    engine.close()
    assert "spare" not in lanes


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_idle_connections_neither_fill_the_server_nor_stay(tmp_path, tls):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "pair"
    )
    server = Server(tmp_path)
    server.party.command = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *server.party.command]
    with server.start("--no-trainer", *["--tls-cert=pair"] * tls), ExitStack() as held:
        place = ("127.0.0.1", httpx.URL(server.url).port)
        for number in range(500):
            idle = held.enter_context(socket.create_connection(place, 60))
            idle.sendall(b"GET / HTTP/1.1\r\nHo" * (number % 2 and not tls))
            time.sleep(0.001)
        with server.http() as http:
            assert http.get("/v1/models").json() == {"models": []}
            with pytest.raises(httpx.TransportError):
                http.get("/v1/models", headers={"X-Long": "a" * 2**21})
        with suppress(ConnectionResetError):
            assert idle.recv(1) == b""


def test_a_trickling_query_holds_only_its_bytes_and_ends_with_its_invitation(
    server, owner, invitation, photos
):
    slow, place = owner.invite("served"), ("127.0.0.1", httpx.URL(server.url).port)
    head = "POST /v2/models/served/infer HTTP/1.1\r\nHost: x\r\n"
    head += f"Authorization: Bearer {slow.token}\r\n"
    with ExitStack() as held, Client(invitation, retry_seconds=0) as client:
        callers = [held.enter_context(socket.create_connection(place, 60)) for _ in range(3)]
        for caller in callers:
            caller.sendall(
                f"{head}Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n".encode()
            )
            assert caller.recv(100).startswith(b"HTTP/1.1 100")
        assert client.predict(next(photos.glob("test/azure-7/*"))).label == "azure-7"
        owner.revoke("served", slow.id)
        time.sleep(2.1)
        callers[0].sendall(b"1\r\n \r\n")
        assert callers[0].recv(100).startswith(b"HTTP/1.1 401")


@pytest.mark.slow
def test_a_long_job_gives_another_owners_a_turn(photos, tmp_path):
    options = Options(backbone=TINY, scheme="paper", patch_size=32)
    with Server(tmp_path, turn_seconds=1, precision="fp32").start() as server:
        token = server.party.run("add-owner", "second").stdout.strip()
        with (
            Owner(server.url, server.token, tmp_path / "a") as first,
            Owner(server.url, token, tmp_path / "b") as second,
        ):
            for name in ("long", "longer"):
                first.train(photos, name=name, options=options, epochs=1000, detach=True)
            assert second.train(photos, name="short", options=options, epochs=1).served

            def events():
                return [event.text.split(" on ")[0] for event in first.status("long").job.events]

            wait_for(lambda: len(events()) >= 4)
            assert events()[2:4] == [
                "It gave another owner's job a turn",
                "Resumed from a checkpoint",
            ]
            assert first.status("longer").state == "queued"
