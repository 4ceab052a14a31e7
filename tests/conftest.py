import importlib
import os
import random
import signal
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from parties import TINY, Server, write_photos
from veilvit_owner import Options, Owner
from veilvit_owner.method import keys

# A suite started in the background inherits an ignored Ctrl-C, and would pass that on.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Two test processes share the cores, and threads that spin while they wait would starve both.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
torch.set_num_threads(1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start hundreds of processes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # Its first import writes a file, which two test processes would race for.
    if not (Path.home() / ".art" / "config.json").exists():
        importlib.import_module("art")


def pytest_addoption(parser):
    parser.addoption(
        "--kills", type=int, default=3, help="How often test_kills.py kills a process."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "unpack"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Clients remember scenes there."""
    os.environ["VEILVIT_HOME"] = str(tmp_path_factory.mktemp("default-home"))


@pytest.fixture
def seeded(monkeypatch):
    """The same keys and the same attacker each time, for tests with a statistical threshold."""
    fixed = SimpleNamespace(SystemRandom=lambda: random.Random(0), token_hex=lambda n: "5e" * n)
    monkeypatch.setattr(keys, "secrets", fixed)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    # fp32, so that served answers can be compared closely with local ones on any processor.
    running = Server(tmp_path_factory.mktemp("server"), precision="fp32")
    running.party.environment["OMP_NUM_THREADS"] = "2"  # so that the engine has two lanes
    yield running.start()
    running.stop()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_photos(root / "train", 8)
    write_photos(root / "test", 3, seed=1)
    return root


@pytest.fixture(scope="session")
def owner(server, tmp_path_factory):
    with Owner(server.url, server.token, tmp_path_factory.mktemp("home")) as owner:
        yield owner


@pytest.fixture(scope="session")
def invitation(owner, photos):
    """For a served mosaic model, which tests must leave as it is."""
    owner.train(photos, name="served", options=Options(backbone=TINY), epochs=2)
    return owner.invite("served")


@pytest.fixture(scope="session")
def unpack(tmp_path_factory):
    """Gives a folder of real photos."""
    if not (archives := os.environ.get("VEILVIT_TEST_PHOTOS")):
        pytest.skip("it needs real photos: set VEILVIT_TEST_PHOTOS, as CONTRIBUTING.md explains")
    root = tmp_path_factory.mktemp("data")

    def unpacked(name):
        if not (root / name).exists():
            with zipfile.ZipFile(Path(archives, f"{name}.zip")) as archive:
                archive.extractall(root)
        return root / name

    return unpacked
