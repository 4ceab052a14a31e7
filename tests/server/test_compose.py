import yaml

from parties import ROOT

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def volumes(service):
    return {mount.split(":")[0] for mount in SERVICES[service]["volumes"]}


def test_the_server_is_published_on_loopback_only():
    assert SERVICES["server"]["ports"] == ["127.0.0.1:8420:8420"]


def test_the_server_sees_no_volume_that_another_party_writes():
    assert volumes("server") == {"server-data"}
    assert "server-data:/data:ro" in SERVICES["owner"]["volumes"]
    assert volumes("client") == {"handover"}
