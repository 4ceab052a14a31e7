"""The gateway as programs use it, and the client's own timeouts."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import httpx
import pytest
import trustme
from PIL import Image
from skimage import data

from parties import ROOT, Party, gateway, stopping, tcp_server
from veilvit_client import AsyncClient, Client, PhotoError, UnreachableError
from veilvit_client.gateway.app import MAX_PHOTO_BYTES, MOST_REQUESTS
from veilvit_shared.protocol.connection import trusting


@pytest.fixture(scope="module")
def folder(invitation, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    invitation.save(folder / "invitation")
    shutil.copy(next(photos.glob("test/azure-7/*")), folder / "rose.jpg")
    Image.fromarray(data.astronaut()).save(folder / "stranger.png")
    return folder


@pytest.fixture(scope="module")
def running(folder):
    with gateway(folder, "serve", "--invite=invitation", "--port=0") as reach:
        yield reach


@pytest.fixture
def http(running):
    headers = {"Authorization": f"Bearer {running[1]}"}
    with httpx.Client(base_url=running[0], headers=headers, timeout=60, trust_env=False) as http:
        yield http


def test_a_body_and_a_form_get_what_predict_prints(http, folder):
    printed = Party("client", folder).json("predict", "--invite=invitation", "rose.jpg")
    photo = (folder / "rose.jpg").read_bytes()
    from_a_form = http.post("/predict", files={"any": ("rose.jpg", photo)}).json()
    assert from_a_form.keys() == printed.keys()
    assert (from_a_form["file"], from_a_form["label"], printed["familiar"]) == (
        "rose.jpg",
        "azure-7",
        True,
    )
    raw = http.post("/predict?top=1", content=photo).json()
    assert raw["top"] == [
        {"label": "azure-7", "confidence": pytest.approx(printed["confidence"], abs=1e-4)}
    ]
    assert "/predict" in http.get("/openapi.json").json()["paths"]


def test_an_unfamiliar_photo_has_no_label_in_any_format(folder):
    client, query = Party("client", folder), ("predict", "--invite=invitation", "stranger.png")
    answer = client.json(*query)
    assert (answer["label"], answer["familiar"]) == (None, False)
    assert answer["confidence"] == answer["top"][0]["confidence"]
    assert client.run(*query).stdout.split()[1] == "unfamiliar"
    assert re.search('"stranger.png","",0.*"unfamiliar"', client.run(*query, "--csv").stdout)


def test_bad_requests_are_explained(http, running):
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    for status, cause, request in (
        (401, "token", {"headers": {"Authorization": "Bearer wrong"}}),
        (401, "token", {"headers": {"Authorization": ""}, "params": {"token": running[1]}}),
        (422, "not an image", {"content": b"text"}),
        (400, "can't be read", {"params": {"top": 0}}),
        (400, "form", {"content": b"broken", "headers": form}),
        (400, "Too many files", {"files": {"a": ("a", b"1"), "b": ("b", b"2")}}),
        (413, "64 MiB", {"content": iter([bytes(2**20)] * 65)}),
    ):
        reply = http.post("/predict", **request)
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text
    page = http.get("/")
    assert running[1] not in page.text
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]


def test_too_much_is_refused_before_it_is_read(running):
    def started(size):
        caller = socket.create_connection(("127.0.0.1", httpx.URL(running[0]).port), 60)
        head = f"POST /predict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {running[1]}\r\n"
        caller.sendall(f"{head}Expect: 100-continue\r\nContent-Length: {size}\r\n\r\n".encode())
        return caller, caller.recv(100).split()[1]

    callers = [started(size) for size in [MAX_PHOTO_BYTES + 1] + [9] * (MOST_REQUESTS + 1)]
    assert [status for _, status in callers] == [b"413"] + [b"100"] * MOST_REQUESTS + [b"503"]
    for caller, _ in callers:
        caller.close()


@pytest.mark.parametrize(("language", "program"), [("sh", "curl"), ("js", "node")])
def test_the_manuals_examples(running, folder, language, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    section = (ROOT / "docs" / "gateway.md").read_text().partition("## From a program")[2]
    example = re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]
    command = ["sh", "-ec"] if language == "sh" else ["node", "--input-type=module", "-e"]
    environment = {"PATH": os.environ["PATH"], "GATEWAY": running[0], "TOKEN": running[1]}
    shown = subprocess.check_output([*command, example], cwd=folder, env=environment, text=True)
    assert shown.count('"label":"azure-7","confidence"') >= 2 or shown.startswith("azure-7 ")


def test_beyond_loopback_it_needs_tls_and_shows_a_qr_code(folder):
    client, command = Party("client", folder), ("serve", "--invite=invitation", "--port=0")
    assert "--tls-cert" in client.error(*command, "--host=0.0.0.0")
    authority = trustme.CA()
    pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pair.write_to_path(folder / "pair.pem")
    with stopping(client.start(*command, "--host=0.0.0.0", "--tls-cert=pair.pem")) as process:
        port, token = re.search(r"https://\S+:(\d+)/#(\S+)", process.stdout.readline()).groups()
        reply = httpx.post(
            f"https://127.0.0.1:{port}/predict",
            content=(folder / "rose.jpg").read_bytes(),
            headers={"Authorization": f"Bearer {token}"},
            verify=trusting(authority.cert_pem.bytes().decode()),
            trust_env=False,
            timeout=60,
        )
        process.terminate()
        assert (reply.json()["label"], "█" in process.stdout.read()) == ("azure-7", True)


def test_the_gateway_loads_no_torch():
    check = "import sys, veilvit_client.gateway.running; print(json.dumps('torch' in sys.modules))"
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", f"import json; {check}"]))
        is False
    )


def test_the_async_client_gives_the_clients_answers(invitation, folder):
    async def ask():
        async with AsyncClient(invitation) as client:
            one, two = await asyncio.gather(
                *(client.predict(folder / "rose.jpg") for _ in range(2))
            )
            return (
                one,
                two,
                *[each async for each in client.predict_many([folder / "rose.jpg", b""])],
            )

    *answers, refused = asyncio.run(ask())
    assert ([each.label for each in answers], type(refused)) == (["azure-7"] * 3, PhotoError)


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"])
def test_a_timeout_ends_a_query_whatever_the_server_does(invitation, folder, reply):
    def stall(peer):
        peer.sendall(reply)
        for _ in range(3000):  # longer than any limit but the timeout
            peer.sendall(b" " * bool(reply))
            time.sleep(0.1)

    with tcp_server(stall) as url:
        silent = invitation.model_copy(update={"server": url})
        with (
            Client(silent, timeout=0.5) as client,
            pytest.raises(UnreachableError, match="timed out"),
        ):
            client.predict(folder / "rose.jpg")
