import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from safetensors.numpy import save

from parties import NETWORK, made_for, put
from veilvit_client import Client
from veilvit_shared.errors import KeyMismatchError, RefusedError, TooLargeError
from veilvit_shared.protocol.inference import encode_query

INFER = "/v2/models/served/infer"


@pytest.fixture
def http(server):
    with server.http() as client:
        yield client


@pytest.fixture
def blank(http):
    """The path of a model that has had nothing uploaded."""
    http.put("/v1/models/blank", json={"key_id": "0" * 32, "network": NETWORK}).raise_for_status()
    yield "/v1/models/blank"
    http.delete("/v1/models/blank")


@pytest.fixture
def client(invitation):
    with Client(invitation) as client:
        yield client


@pytest.fixture
def tiles(client, photos):
    return np.stack([client.encrypt(path) for path in sorted(photos.glob("test/*/*"))])


@pytest.mark.parametrize(("known", "status"), [(False, b"401"), (True, b"413")])
def test_a_refusal_does_not_wait_for_the_body(server, known, status):
    head = (
        "PUT /v1/models/m/shards/0 HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n"
        f"Authorization: Bearer {server.token if known else 'wrong'}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).split()[1] == status


def test_a_body_without_a_length_is_bounded_too(http):
    assert http.put("/v1/models/m", content=iter([b" " * 50_000] * 4)).status_code == 413


@pytest.mark.parametrize(
    "change",
    [
        {"architecture": "hf-hub:someone/model"},
        {"classes": 10**9},
        {"tiles": 197},
        {"positions": "per_tile"},
    ],
)
def test_only_allowed_networks_are_built(http, change):
    reply = http.put("/v1/models/m", json={"key_id": "0" * 32, "network": NETWORK | change})
    assert reply.status_code == 400
    assert "network" in reply.json()["error"]


def test_uploads_are_checked_and_leave_nothing_when_refused(server, http, blank):
    before = set(server.data.rglob("*.safetensors"))
    tiles, labels = np.zeros((2, 4, 768), np.uint8), np.array([0, 1])
    good, shard = save({"tiles": tiles, "labels": labels}), blank + "/shards/{}"
    for bad in (
        b"\x80\x04 a pickle",
        good[:-1],
        save({"tiles": tiles}),
        save({"tiles": tiles, "labels": labels - 1}),
        save({"tiles": tiles, "labels": labels[:1]}),
        save({"tiles": tiles[:, :3].copy(), "labels": labels}),
        save({"tiles": tiles.astype(np.float32), "labels": labels}),
    ):
        assert "A shard must be" in put(http, shard, bad).json()["error"]
        assert "don't fit" in put(http, f"{blank}/weights", bad).json()["error"]
    damaged = http.put(shard.format("0" * 64), content=good, headers=made_for(http, blank))
    assert "checksum" in damaged.json()["error"]
    assert set(server.data.rglob("*.safetensors")) == before
    assert [put(http, shard, good).status_code for _ in range(2)] == [204, 204]
    assert len(server.stored() - before) == 1
    assert put(http, f"{blank}/weights", bytes(24 * 2**20)).status_code == 413
    job = http.post(f"{blank}/jobs", json={"recipe": {"epochs": 1}}, headers=made_for(http, blank))
    assert "not complete" in job.json()["error"]
    assert "not trained yet" in http.get(f"{blank}/weights").json()["error"]


def test_a_write_must_name_the_current_key_and_revision(server, http, blank):
    def shard(label):
        content = save({"tiles": np.zeros((2, 4, 768), np.uint8), "labels": np.array([0, label])})
        put(http, blank + "/shards/{}", content).raise_for_status()
        return hashlib.sha256(content).hexdigest()

    def state(revision, checksum, **more):
        body = {"revision": revision, "shards": {"train": [checksum], "validation": []}, **more}
        return http.put(f"{blank}/contents", json=body, headers=made_for(http, blank))

    before, earlier = server.stored(), made_for(http, blank)
    of_a_third_class, held = shard(2), shard(1)
    assert "of this model's classes" in state(1, of_a_third_class).json()["error"]
    assert state(1, "0" * 64).status_code == 409
    assert http.get(blank).json()["revision"] == 0
    assert state(1, held).json()["images"] == {"train": 2, "validation": 0}
    assert len(server.stored() - before) == 1  # what was staged and not taken is gone
    no_shards = {"train": [], "validation": []}
    rotation = {"key_id": "2" * 32, "weights": held, "versions": {}, "shards": no_shards}
    guarded = [
        ("PUT", "/weights", None),
        ("PUT", f"/weights/{held}?classes=2", None),
        ("PUT", f"/shards/{held}", None),
        ("POST", f"/shards/{held}/edits", {"labels": [0, None]}),
        ("PUT", "/contents", {"revision": 5, "shards": no_shards}),
        ("POST", "/jobs", {"recipe": {"epochs": 1}}),
        ("POST", "/rotation", rotation),
    ]
    others = [
        ("PUT", "/served", {"version": 1}),
        ("POST", "/invitations", {}),
        ("DELETE", "", None),
    ]
    other_key = made_for(http, blank) | {"X-Key-Id": "1" * 32}
    for headers, code, writes in (
        (earlier, "stale_revision", guarded + others),
        (other_key, "key_mismatch", guarded + others),
        ({}, "stale_revision", guarded),
    ):
        for method, path, body in writes:
            reply = http.request(method, blank + path, json=body, headers=headers)
            assert (reply.status_code, reply.json()["code"]) == (409, code), path
    assert state(2, shard(2), added_classes=["a" * 32]).json()["network"]["classes"] == 3
    assert "only be added" in state(3, shard(1), added_classes=["b" * 32]).json()["error"]


def test_refusals_give_no_advice_about_commands(http, blank):
    """The caller may be a program, or a client who has no such command."""
    job, now = {"recipe": {"epochs": 1}}, made_for(http, blank)
    for reply in (
        http.get("/v1/models/absent"),
        http.get("/v2/models/blank/ready"),
        http.get(f"{blank}/weights?version=7"),
        http.post(f"{blank}/jobs", json=job),
        http.post(f"{blank}/jobs", json=job, headers=now),
        http.post(f"{blank}/jobs", json=job, headers=now | {"X-Key-Id": "1" * 32}),
        http.delete(f"{blank}/invitations/{'0' * 32}"),
    ):
        assert reply.is_client_error
        assert reply.json()["hint"]
        assert "veilvit-" not in reply.text


def test_metadata_describes_the_tensors(server, invitation):
    with server.http(invitation.token) as invited:
        metadata = invited.get("/v2/models/served").json()
        assert invited.get("/v2/models/served/ready").status_code == 200
    shape = [-1, invitation.cipher.tiling.tiles, 768]
    assert metadata["inputs"] == [{"name": "tiles", "datatype": "UINT8", "shape": shape}]
    assert metadata["outputs"] == [
        {"name": "logits", "datatype": "FP32", "shape": [-1, 3]},
        {"name": "unfamiliarity", "datatype": "FP32", "shape": [-1]},
    ]


def json_query(invitation, tiles, **changes):
    tensor = {"name": "tiles", "datatype": "UINT8", "shape": tiles.shape, "data": tiles.tolist()}
    return {"id": "q1", "parameters": {"key_id": invitation.key_id}, "inputs": [tensor | changes]}


def test_json_tensors_give_the_same_answer_as_binary_ones(http, client, invitation, tiles):
    answer = http.post(INFER, json=json_query(invitation, tiles[:2])).json()
    [output] = answer["outputs"]
    assert (answer["id"], answer["model_name"], output["shape"]) == ("q1", "served", [2, 3])
    np.testing.assert_allclose(output["data"], client.logits(tiles[:2]).ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"datatype": "FP32"}, "must be 'tiles' of UINT8"),
        ({"data": [1, 2]}, "values, not 2"),
        ({"data": [[1], {}]}, "array of numbers"),
        ({"data": None}, "bytes of binary data"),
        ({"shape": [-1, 1, 1]}, "shape"),
    ],
)
def test_a_malformed_tensor_is_explained(http, invitation, tiles, change, cause):
    reply = http.post(INFER, json=json_query(invitation, tiles[:1], **change))
    assert reply.status_code == 400
    assert cause in reply.json()["error"]


def test_values_out_of_range_are_not_wrapped(http, invitation, tiles):
    reply = http.post(INFER, json=json_query(invitation, tiles[:1].astype(int) + 200))
    assert "from 0 to 255" in reply.json()["error"]


def test_a_tensor_of_the_wrong_shape_is_told_the_right_one(client, tiles):
    with pytest.raises(
        RefusedError, match=rf"shape \[9, 7, 768\].*\[images, {tiles.shape[1]}, 768"
    ):
        client.logits(tiles[:, :7])
    with pytest.raises(TooLargeError, match="at most 64"):
        client.logits(tiles.repeat(8, axis=0))


def test_another_key_is_refused_by_name(http, invitation, tiles):
    other = invitation.model_copy(update={"key_id": "f" * 32})
    with Client(other) as client, pytest.raises(KeyMismatchError, match=r"f{32}.*model 'served'"):
        client.logits(tiles)
    body, headers = encode_query(tiles, "f" * 32)
    assert http.post(INFER, content=body, headers=headers).status_code == 409
    unnamed = json_query(invitation, tiles[:1]) | {"parameters": {}}
    assert http.post(INFER, json=unnamed).status_code == 409


def test_simultaneous_queries_each_get_their_own_answer(client, tiles):
    alone = np.concatenate([client.logits(one[None]) for one in tiles])
    assert len(np.unique(alone.round(3), axis=0)) == 9
    picks = [[n % 9, (n + 4) % 9][: 1 + n % 2] for n in range(24)]
    with ThreadPoolExecutor(12) as pool:
        together = pool.map(lambda pick: client.logits(tiles[pick]), picks)
        for pick, logits in zip(picks, together, strict=True):
            np.testing.assert_allclose(logits, alone[pick], atol=1e-4)


def test_a_bad_query_does_not_fail_those_beside_it(http, client, invitation, tiles):
    body, headers = encode_query(tiles[:2], invitation.key_id)
    bodies = [body[: len(body) - n % 2] for n in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda each: http.post(INFER, content=each, headers=headers), bodies)
    assert [reply.status_code for reply in replies] == [200, 400] * 6


def test_tritons_client_can_use_a_model(server, client, invitation, tiles):
    headers = {"Authorization": f"Bearer {invitation.token}"}
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as theirs:
        assert theirs.is_server_live()
        assert theirs.is_server_ready()
        assert theirs.is_model_ready("served", headers=headers)
        assert theirs.get_server_metadata(headers)["name"] == "veilvit"
        [described] = theirs.get_model_metadata("served", headers=headers)["inputs"]
        tensor = triton.InferInput(described["name"], list(tiles.shape), described["datatype"])
        tensor.set_data_from_numpy(tiles)
        parameters = {"key_id": invitation.key_id}
        answer = theirs.infer("served", [tensor], headers=headers, parameters=parameters)
        [number] = theirs.get_model_metadata("served", headers=headers)["versions"]
        assert theirs.is_model_ready("served", number, headers=headers)
        assert not theirs.is_model_ready("served", "2", headers=headers)
        named = theirs.infer("served", [tensor], number, headers=headers, parameters=parameters)
    assert named.get_response()["model_version"] == number == "1"
    np.testing.assert_allclose(answer.as_numpy("logits"), client.logits(tiles), atol=1e-4)
