"""Who may do what, and how much of it."""

import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
import trustme

from parties import NETWORK, TINY, Party, Server, put, wait_for
from veilvit_client import Client
from veilvit_owner import Options, Owner
from veilvit_shared.errors import TokenError, UnreachableError
from veilvit_shared.protocol.connection import trusting
from veilvit_shared.protocol.inference import encode_query

MODEL = {"key_id": "0" * 32, "network": NETWORK}
OPEN = {"/v2/health/live", "/v2/health/ready"}
NO_SHARDS = {"train": [], "validation": []}
BODIES = {
    "jobs": {"recipe": {"epochs": 1}},
    "served": {"version": 1},
    "contents": {"revision": 9, "shards": NO_SHARDS},
    "rotation": {"key_id": "1" * 32, "weights": "0" * 64, "versions": {}, "shards": NO_SHARDS},
    "edits": {"labels": [0]},
    "invitations": {},
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def neighbour(server):
    """Another owner's token."""
    return server.party.run("add-owner", "neighbour").stdout.strip()


def test_every_route_against_every_kind_of_token(server, owner, invitation, neighbour):
    with server.http() as http:
        paths = http.get("/openapi.json").json()["paths"]
        http.put("/v1/models/other", json=MODEL).raise_for_status()
        for_another_model = http.post("/v1/models/other/invitations", json={}).json()["token"]
    expired, revoked = (
        owner.invite("served", expires=timedelta(seconds=0.01)),
        owner.invite("served"),
    )
    owner.revoke("served", revoked.id)
    metrics = server.party.run("metrics-token").stdout.strip()
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert len(routes) >= 29
    before = owner.status("served")

    def status(token, method, route):
        path = route.format(name="served", checksum="0" * 64, number=1, invitation=invitation.id)
        headers = {"X-Checksum-SHA256": "0" * 64, "X-Key-Id": before.key_id}
        headers["X-Revision"] = str(before.revision)
        with server.http(token) as http:
            if token == "none":
                del http.headers["Authorization"]
            body = BODIES.get(route.rpartition("/")[2]) if method != "GET" else None
            return http.request(method, path, json=body, headers=headers).status_code

    for method, route in routes:
        is_query = route.startswith("/v2")
        expected = {
            **dict.fromkeys(["none", "wrong", expired.token, revoked.token], 401),
            metrics: 200 if route == "/metrics" else 403,
            for_another_model: 200 if route == "/v2" else 403,
            invitation.token: (400 if method == "POST" else 200) if is_query else 403,
            neighbour: 404 if "{name}" in route else 403 if route == "/metrics" else 200,
        }
        if (method, route) == ("PUT", "/v1/models/{name}"):
            expected[neighbour] = 400  # it would make a model of their own, but there is no body
        for token, wanted in expected.items():
            assert status(token, method, route) == (200 if route in OPEN else wanted), (
                route,
                token,
            )
        if method == "GET" and "{checksum}" not in route:
            assert status(server.token, method, route) == 200, route
    assert owner.status("served") == before


def test_owners_are_blind_to_each_other(server, owner, invitation, neighbour):
    with server.http(neighbour) as http:
        assert http.get("/v1/models").json() == {"models": []}
        assert http.get("/v1/models/served").text == http.get("/v1/models/absent").text.replace(
            "absent", "served"
        )
        assert not http.put("/v1/models/served", json=MODEL).json()["served"]
        assert http.delete(f"/v1/models/served/invitations/{invitation.id}").status_code == 404
        assert re.search(r"neighbour +1 models", server.party.run("owners").stdout)
        assert server.party.run("remove-owner", "neighbour", "--yes").returncode == 0
        assert http.get("/v1/models").status_code == 401
    assert owner.status("served").served


def test_invitations_are_listed_and_revoked_and_expire(server, owner, invitation, photos, tmp_path):
    home, photo = owner.home.folder("served").parents[1], next(photos.rglob("*.jpg"))
    cli = Party("owner", tmp_path, server=server.url, token=server.token, home=home)
    made = cli.json("invite", "served", "--out=guest", "--expires=2d", "--for=Ward 7 [night]")
    [listed] = [each for each in cli.json("invitations", "served") if each["id"] == made["id"]]
    assert (listed["label"], listed["last_used"]) == ("Ward 7 [night]", None)
    assert not any(b"Ward 7" in path.read_bytes() for path in server.data.glob("veilvit.db*"))
    assert listed["expires"] == pytest.approx(time.time() + 2 * 86400, abs=600)
    with Client(tmp_path / "guest") as guest, Client(invitation) as other:
        assert guest.predict(photo).label == other.predict(photo).label
        [used] = [each for each in owner.invitations("served") if each.id == made["id"]]
        assert used.last_used == pytest.approx(time.time(), abs=600)
        assert "Ward 7 [night]" in cli.run("invitations", "served").stdout
        cli.json("revoke", "served", "guest")
        with pytest.raises(TokenError, match="revoked"):
            guest.predict(photo)
        assert other.predict(photo)
    with (
        Client(owner.invite("served", expires=timedelta(seconds=0.001))) as late,
        pytest.raises(TokenError, match="expired"),
    ):
        late.predict(photo)


def test_metrics_and_logs_count_requests_and_name_no_one(server, invitation, photos):
    with Client(invitation) as client, server.http() as http:
        client.predict(next(photos.rglob("*.jpg")))
        reply = http.get("/v1/models/served", headers={"X-Request-ID": "trace-7"})
        metrics = http.get("/metrics").text
    assert reply.headers["X-Request-ID"] == "trace-7"
    assert float(re.search(r"^veilvit_images_total (\S+)", metrics, re.MULTILINE)[1]) >= 1
    assert 'route="/v2/models/{name}/infer",status="200"' in metrics
    wait_for(lambda: "trace-7" in server.log.read_text())
    entries = [json.loads(line) for line in server.log.read_text().splitlines()]
    [entry] = [each for each in entries if each.get("request_id") == "trace-7"]
    assert (entry["route"], entry["status"]) == ("/v1/models/{name}", 200)
    for text in (metrics, server.log.read_text()):
        assert not any(
            secret in text for secret in ("models/served", server.token, invitation.token)
        )


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """A server with small limits, and TLS under a private authority."""
    limits = {
        "queue_mb": 1,
        "requests_per_second": 20,
        "largest_model_mb": 30,
        "owner_storage_mb": 100,
        "owner_models": 3,
        "model_memory_mb": 120,
        "precision": "fp32",
    }
    server, authority = Server(tmp_path_factory.mktemp("tight"), **limits), trustme.CA()
    authority.cert_pem.write_to_path(ca_file := server.folder / "ca.pem")
    pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pair.write_to_path(server.folder / "server.pem")
    with (
        server.start("--tls-cert=server.pem"),
        Owner(server.url, server.token, server.folder / "home", ca_file=ca_file) as server.owner,
    ):
        yield server


@pytest.fixture
def tight_http(tight):
    time.sleep(2)  # for the token's allowance to fill
    with tight.http(verify=trusting((tight.folder / "ca.pem").read_text())) as http:
        yield http


def test_a_private_authority_travels_in_the_invitation(tight, photos):
    with (
        Owner(tight.url, tight.token) as doubter,
        pytest.raises(UnreachableError, match="--ca-file"),
    ):
        doubter.models()
    for name in ("a", "b"):
        tight.owner.train(
            photos, name=name, options=Options(backbone=TINY, scheme="paper"), epochs=1
        )
    tight.owner.invite("a", tight.folder / "a.invite")
    answers = Party("client", tight.folder).json_lines(
        "predict", "--invite=a.invite", photos / "test"
    )
    assert [answer["label"] for answer in answers] == [Path(a["file"]).parent.name for a in answers]


def test_models_take_turns_in_a_small_memory(tight, tight_http, photos):
    for name in "aba":
        assert tight.owner.evaluate(name, photos).accuracy == 1
        loaded = re.search(
            r"^veilvit_loaded_model_bytes (\S+)", tight_http.get("/metrics").text, re.M
        )
        assert 80e6 < float(loaded[1]) <= 120 * 2**20


def test_a_full_queue_refuses_at_once_and_the_client_waits_its_turn(tight, tight_http, photos):
    invitation = tight.owner.invite("a")
    with Client(invitation) as client, ThreadPoolExecutor(1) as pool:
        photo = next(photos.glob("test/azure-7/*"))
        body, headers = encode_query(client.encrypt(photo)[None], invitation.key_id)
        head = "POST /v2/models/a/infer HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\n"
        context = trusting(invitation.authority)
        plain = socket.create_connection(("127.0.0.1", httpx.URL(tight.url).port))
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as hog:
            head += f"Expect: 100-continue\r\nAuthorization: Bearer {tight.token}\r\n\r\n"
            hog.sendall(head.encode())
            assert hog.recv(100).startswith(b"HTTP/1.1 100")
            hog.sendall(bytes(950_000))
            time.sleep(0.5)  # it must have its room first, or it would be the one that is refused

            def refusal():
                reply = tight_http.post("/v2/models/a/infer", content=body, headers=headers)
                return reply.status_code == 503 and reply

            assert wait_for(refusal).headers["Retry-After"] == "1"
            waiting = pool.submit(client.predict, photo)
            time.sleep(0.5)
            assert not waiting.done()
        assert waiting.result().label == "azure-7"


def test_size_storage_and_rate_limits(tight_http):
    large = NETWORK | {"architecture": "vit_base_patch16_224"}
    assert "30 MiB" in tight_http.put("/v1/models/c", json=MODEL | {"network": large}).text
    assert [tight_http.put(f"/v1/models/{n}", json=MODEL).status_code for n in "cd"] == [200, 413]
    over = put(tight_http, "/v1/models/c/shards/{}", bytes(20 * 2**20))
    assert (over.status_code, over.json()["code"]) == (413, "over_quota")
    limited = wait_for(lambda: (r := tight_http.get("/v2")).status_code == 429 and r, pause=0)
    assert limited.headers["Retry-After"] == "1"


def test_schemathesis_finds_no_server_error(tmp_path):
    with Server(tmp_path).start("--no-trainer") as server:
        (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "m"\n')
        for configuration in (["--config-file=schemathesis.toml"], []):
            with server.http() as http:
                http.put("/v1/models/m", json=MODEL)
            command = [Path(sys.executable).with_name("schemathesis"), *configuration, "run"]
            options = ["--checks=not_a_server_error", "--max-examples=15", "--seed=1"]
            # Deleting the model would leave the other routes nothing to reach.
            options += (
                ["--phases=coverage,fuzzing", "--exclude-method=DELETE"]
                if configuration
                else ["--phases=fuzzing"]
            )
            options += [f"--header=Authorization: Bearer {server.token}"]
            options += [f"--header=X-Key-Id: {MODEL['key_id']}", "--header=X-Revision: 0"]
            result = subprocess.run(
                [*command, f"{server.url}/openapi.json", *options],
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, result.stdout
            (tmp_path / "schemathesis.toml").unlink(missing_ok=True)
    statuses = [json.loads(line).get("status") for line in server.log.read_text().splitlines()]
    assert statuses.count(400) > 100
    assert 500 not in statuses
