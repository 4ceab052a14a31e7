"""What stands around a server: its database, bucket and GPU, and proxies and certificates."""

import re
import shutil
import ssl
import subprocess
import time
from contextlib import contextmanager
from datetime import timedelta

import httpx
import obstore
import psycopg
import pytest
import torch
import trustme
from sqlalchemy import text

import services
from parties import NETWORK, ROOT, TINY, Party, Server, stopping, tcp_server, wait_for
from veilvit_owner import Options, Owner
from veilvit_owner.workflow.pretrained import find_backbone
from veilvit_server.settings import Settings
from veilvit_server.store import bucket
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files
from veilvit_server.store.storage import BucketError
from veilvit_server.worker import trainer
from veilvit_shared.errors import (
    BusyError,
    InputError,
    TooLargeError,
    TrainingError,
    UnreachableError,
)
from veilvit_shared.nn import hardware
from veilvit_shared.protocol import connection

pytestmark = pytest.mark.slow
MODEL = {"key_id": "0" * 32, "network": NETWORK}
needs_nginx = pytest.mark.skipif(
    not (services.NGINX and shutil.which("openssl")), reason="needs nginx and openssl"
)


@pytest.mark.skipif(not services.INITDB, reason="needs PostgreSQL")
def test_postgresql_keeps_the_urls_options_and_a_failover_is_an_outage(tmp_path):
    with services.postgresql() as url, psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE SCHEMA ours")
        ours = f"{url}?options=-csearch_path%3Dours"
        with Database(Settings(data=tmp_path, database_url=ours)).reading() as session:
            assert session.scalar(text("SELECT count(*) FROM ours.models")) == 0
            driver = session.connection().connection.driver_connection
            assert driver.info.get_parameters()["keepalives_idle"] == "20"
        with (
            Server(tmp_path, database_url=ours).start("--no-trainer") as server,
            server.http() as http,
        ):

            def write(read_only):
                admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {read_only}")
                admin.execute("SELECT pg_reload_conf()")
                return http.put(f"/v1/models/m{time.monotonic_ns()}", json=MODEL).status_code

            assert wait_for(lambda: (status := write("on")) != 200 and status) == 503
            assert http.get("/v1/models").status_code == 200
            assert wait_for(lambda: (status := write("off")) != 503 and status) == 200


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not services.WEED:
        pytest.skip("needs seaweedfs")
    with services.seaweedfs(tmp_path_factory.mktemp("s3")) as (store, environment):
        yield store, environment


def bucket_with(environment, monkeypatch, tmp_path, url="s3://veilvit/files"):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    return bucket.Bucket(tmp_path, url)


def test_a_missing_bucket_is_no_missing_file_and_stops_a_start(s3, monkeypatch, tmp_path):
    absent = bucket_with(s3[1], monkeypatch, tmp_path, "s3://absent/files")
    for use in (absent.check, lambda: next(absent.read("a")), lambda: absent.remove("a")):
        with pytest.raises(BucketError, match="does not exist"):
            use()
    with pytest.raises(FileNotFoundError):
        next(bucket.Bucket(tmp_path, "s3://veilvit/files").read("a"))
    settings = Settings(data=tmp_path, files_url="s3://absent/files")
    with pytest.raises(BusyError, match="its storage"):  # as for readiness
        Files(Database(settings), settings).check()
    line = Party("server", tmp_path, files_url="s3://absent/files").error("serve", "--port=0")
    assert "bucket does not exist" in line


def test_a_profile_gives_the_buckets_keys(s3, monkeypatch, tmp_path):
    store, environment = s3
    keys = {name: value for name, value in environment.items() if "KEY" in name}
    (tmp_path / "aws").write_text(
        "\n".join(["[ours]", *(f"{n.lower()}={v}" for n, v in keys.items())])
    )
    environment = {name: value for name, value in environment.items() if name not in keys}
    environment |= {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "aws", "AWS_PROFILE": "ours"}
    obstore.put(store, f"files/{'a' * 32}.safetensors", b"there")
    assert bucket_with(environment, monkeypatch, tmp_path).names() == {"a" * 32}
    with pytest.raises(InputError, match="profile 'theirs'"):
        bucket_with({"AWS_PROFILE": "theirs"}, monkeypatch, tmp_path)


def test_a_bucket_under_a_private_authority_that_stalls_is_given_up(monkeypatch, tmp_path):
    authority, context, asked = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def stall(peer):
        with context.wrap_socket(peer, server_side=True) as secured:
            while request := secured.recv(2**16):
                asked.append(request)

    monkeypatch.setattr(bucket, "_SILENCE", timedelta(seconds=1))
    monkeypatch.setitem(bucket._RETRIES, "max_retries", 0)
    with tcp_server(stall) as url:
        environment = {
            "AWS_ENDPOINT": url.replace("http", "https"),
            "AWS_CA_BUNDLE": tmp_path / "ca.pem",
        }
        environment |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        with pytest.raises(BucketError):
            next(bucket_with(environment, monkeypatch, tmp_path).read("a"))
    assert asked[0].startswith(b"GET /veilvit/files/a.safetensors")


@pytest.fixture
def certificates(tmp_path):
    """Made by the manual's own commands."""
    section = (ROOT / "docs" / "server.md").read_text().partition("### A private authority")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    commands = commands.replace("DNS:server.example", "IP:127.0.0.1")
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


@pytest.fixture
def strictly(monkeypatch):
    """As Python 3.13 and later check a certificate."""
    usual = connection.trusting

    def trusting(authority):
        (context := usual(authority)).verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(connection, "trusting", trusting)


@contextmanager
def nginx(server, folder, without=None):
    [port], site = services.free_ports(1), (ROOT / "server" / "nginx.conf").read_text()
    site = site.replace("127.0.0.1:8420", server.url.removeprefix("http://"))
    site = site.replace("443", f"127.0.0.1:{port}").replace("/etc/nginx/veilvit", str(folder))
    site = re.sub(f"{without}.*", "", site) if without else site
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    places = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "conf").write_text(
        f"daemon off; pid {folder}/pid; events {{}} http {{ {places} {site} }}"
    )
    with stopping(subprocess.Popen([services.NGINX, "-c", folder / "conf", "-e", "stderr"])):
        wait_for(lambda: services.is_listening(port))
        with Owner(
            f"https://127.0.0.1:{port}", server.token, folder / "home", ca_file=folder / "ca.pem"
        ) as owner:
            yield owner


@needs_nginx
def test_the_shipped_nginx_configuration_and_certificates(server, photos, certificates, strictly):
    options = Options(backbone=TINY, scheme="paper", patch_size=32)
    with (
        nginx(server, certificates, without="client_max_body_size") as owner,
        pytest.raises(TooLargeError, match="client_max_body_size"),
    ):
        owner.upload(photos, name="behind-nginx", options=options)
    with nginx(server, certificates) as owner:
        owner.delete("behind-nginx")
        assert owner.train(photos, name="behind-nginx", options=options, epochs=1).served
        assert owner.evaluate("behind-nginx", photos).accuracy == 1
        owner.delete("behind-nginx")


@needs_nginx
def test_an_authority_that_newer_pythons_refuse_is_named_as_the_cause(
    server, certificates, strictly
):
    plain = "openssl req -x509 -key ca-key.pem -out ca.pem -subj /CN=veilvit-authority"
    subprocess.run(plain.split(), cwd=certificates, check=True)
    with (
        nginx(server, certificates) as owner,
        pytest.raises(UnreachableError, match=r"Python 3\.13"),
    ):
        owner.models()


def test_proxies_from_the_environment(monkeypatch, tmp_path):
    heard = []

    def handle(peer):
        heard.append(peer.recv(100))
        peer.sendall(b"neither SOCKS nor HTTP\r\n\r\n")

    for name in ("https_proxy", "HTTPS_PROXY", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "fd00::/8, 192.0.2.0/24,.inside.invalid")
    with tcp_server(handle) as url:
        for scheme, greeting in (("socks5", b"\x05"), ("http", b"CONNECT outside.invalid:443")):
            monkeypatch.setenv("ALL_PROXY", url.replace("http", scheme))
            with (
                Owner("https://outside.invalid", "t", tmp_path) as owner,
                pytest.raises(UnreachableError, match="proxy"),
            ):
                owner.models()
            assert heard[-1].startswith(greeting)
    for inside in ("[fd00::7]", "192.0.2.9:8420", "a.inside.invalid"):
        assert connection._proxy_for(httpx.URL(f"https://{inside}")) is None
    monkeypatch.setenv("ALL_PROXY", "socks4://user:secret@proxy.invalid")
    with pytest.raises(InputError, match="ALL_PROXY") as refusal:
        Owner("https://outside.invalid", "t", tmp_path)
    assert "secret" not in str(refusal.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a GPU that does not work")
def test_a_gpu_that_fails_is_passed_over_or_ends_its_trainer(monkeypatch, caplog, tmp_path):
    worker = trainer.Trainer(Settings(data=tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not hardware.choose_hardware.__wrapped__().is_gpu
    assert "The processor is used, because" in caplog.text
    worker._hardware = hardware.Hardware(torch.device("cuda"), bf16=True)
    with pytest.raises(TrainingError, match="GPU no longer works"):
        worker._exit_if_the_gpu_is_lost()


def test_a_non_commercial_licence_is_told():
    assert "rules out commercial use" in find_backbone("vit_base_patch16_224.mae").warning
    assert not find_backbone(TINY).warning
