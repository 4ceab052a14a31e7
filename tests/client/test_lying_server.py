import json
from contextlib import closing

import numpy as np
import pytest

from parties import Party, tcp_server
from veilvit_client import Client, Invitation
from veilvit_owner import Options, Owner
from veilvit_owner.method.keys import make_keys
from veilvit_shared.errors import BadReplyError, BusyError, InputError, UnreachableError
from veilvit_shared.protocol import connection


def replying(body, status="200 OK", headers="", endless=False):
    def handle(peer):
        peer.recv(2**20)
        peer.sendall(f"HTTP/1.1 {status}\r\n{headers}Connection: close\r\n\r\n".encode() + body)
        for _ in range(1000 * endless):
            peer.sendall(b" " * 2**20)
        peer.shutdown(1)
        while peer.recv(2**20):
            pass

    return tcp_server(handle)


def in_turn(*replies):
    """A server that gives each connection the next reply. An empty one is a hang-up."""
    remaining = list(replies)

    def handle(peer):
        peer.recv(2**20)
        peer.sendall(remaining.pop(0))

    return tcp_server(handle)


def response(status, body):
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return (head + body).encode()


def scores(data, shape):
    output = {"name": "logits", "datatype": "FP32", "shape": shape, "data": data}
    return json.dumps({"model_name": "m", "outputs": [output]}).encode()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"body": b"<html>"}, "Invalid JSON"),
        ({"body": scores([float("nan"), 1], [1, 2])}, "array of numbers"),
        ({"body": scores([7, 1], [1, 2]).replace(b"7", b"1e999")}, "not finite"),
        ({"body": scores([1], [1, 1])}, "shape"),
        ({"body": scores([1, 2, 3, 4], [2, 2])}, "shape"),
        ({"body": b"", "endless": True}, "larger than"),
        ({"body": b"", "status": "307 Go", "headers": "Location: /elsewhere\r\n"}, "status 307"),
    ],
)
def test_the_client_rejects_what_cannot_be_an_answer(reply, cause):
    cipher = make_keys(Options().tiling())[1]
    with replying(**reply) as url:
        invitation = Invitation(
            server=url, model="m", token="t", key_id="0" * 32, cipher=cipher, classes=["a", "b"]
        )
        with Client(invitation) as client, pytest.raises(BadReplyError, match=cause):
            client.predict(np.zeros((224, 224, 3), np.uint8))


def test_a_servers_message_stays_text(tmp_path):
    with replying(json.dumps({"error": "\x1b[2J[red]\nrun this"}).encode(), "400 No") as url:
        line = Party("owner", tmp_path, server=url, token="t").error("list")
    assert line == r"Error: \x1b[2J[red]\nrun this"


def test_a_download_that_is_not_the_model_leaves_no_file(owner, invitation, tmp_path):
    info = owner.status("served").model_dump_json().encode()
    with (
        replying(info) as url,
        Owner(url, "t", owner.home.folder("served").parents[1]) as deceived,
        pytest.raises(BadReplyError, match="not a safetensors file"),
    ):
        deceived.download("served", tmp_path / "weights")
    assert list(tmp_path.iterdir()) == []


def test_a_token_is_not_sent_over_plain_http_beyond_loopback():
    with pytest.raises(InputError, match="--allow-http"):
        Owner("http://server.invalid:8420", "t")


def test_headers_that_never_end(tmp_path):
    def handle(peer):
        while True:
            peer.sendall(b"HTTP/1.1 100 Continue\r\n\r\n" * 100)

    with (
        tcp_server(handle) as url,
        Owner(url, "t", tmp_path) as owner,
        pytest.raises(BadReplyError, match="never end"),
    ):
        owner.models()


def test_a_busy_or_restarting_server_is_tried_again_for_a_while(tmp_path, monkeypatch):
    busy = response(503, '{"error": "Busy.", "code": "busy"}')
    replies = (response(502, "<html>"), b"", busy, response(200, '{"models": []}'), b"", busy)
    with in_turn(*replies) as url, Owner(url, "t", tmp_path) as owner:
        assert owner.models() == []
        with pytest.raises(UnreachableError):  # it may have been acted on, so it is not repeated
            owner._remote.cancel("m")
        monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
        with pytest.raises(BusyError):
            owner.models()


def test_no_cookie_of_the_servers_is_kept():
    heard = []

    def handle(peer):
        heard.append(peer.recv(2**20).lower())
        peer.sendall(b"HTTP/1.1 200 OK\r\nSet-Cookie: a=b\r\nConnection: close\r\n\r\n")

    with tcp_server(handle) as url, closing(connection.Connection(f"{url}/under/", "t")) as link:
        for _ in range(2):
            link.send(connection.Request("GET", "/v2"))
    assert [each.startswith(b"get /under/v2 ") for each in heard] == [True, True]
    assert b"cookie" not in heard[1]
