"""Commands that overlap or are cut short, in one home or in two. No trainer is needed."""

import hashlib
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import commands
from holdings import QUICK, assert_holds, found_in
from parties import COLOURS, Notes, Server, wait_for, write_photos
from veilvit_owner import Home, Owner, export_keys, import_keys
from veilvit_owner.keystore import locks
from veilvit_owner.workflow import upload
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.errors import ConflictError, InputError, KeyMismatchError, UnreachableError

PASSPHRASE = "a long enough one"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")).start("--no-trainer") as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    return write_photos(tmp_path / "photos", 4, named_by_class=True)


@pytest.fixture
def homes(server, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "SHARD_BYTES", 400_000)
    with ExitStack() as stack:
        settings = ((server.url, server.token, tmp_path / home) for home in ("here", "there"))
        owners = [stack.enter_context(Owner(*each, reporter=Notes())) for each in settings]
        yield owners
        owners[0].delete("m")
    assert server.stored() == set()


def carry(source, target):
    bundle = source.home.root.parent / f"{time.monotonic_ns()}.keys"
    export_keys(source.home, "m", bundle, PASSPHRASE)
    import_keys(target.home, bundle, PASSPHRASE)


@pytest.fixture
def twins(homes, folder):
    """Two homes with the keys of one model."""
    homes[0].upload(folder, name="m", options=QUICK)
    carry(*homes)
    return homes


@pytest.fixture
def meanwhile(monkeypatch):
    """Does something else just before, or just after, the next call of one of Remote's methods."""

    def arrange(method, action, after=False):
        request = getattr(Remote, method)

        def interrupted(*arguments):
            monkeypatch.setattr(Remote, method, request)
            result = request(*arguments) if after else None
            action()
            return result if after else request(*arguments)

        monkeypatch.setattr(Remote, method, interrupted)

    return arrange


@contextmanager
def cut_off(meanwhile, method, after=True):
    def fail():
        raise UnreachableError("The cable came out.")

    meanwhile(method, fail, after)
    with pytest.raises(UnreachableError):
        yield


def batch(folder, seed, **more):
    return write_photos(folder.with_name(f"batch-{seed}"), 1, seed, named_by_class=True, **more)


@pytest.mark.parametrize("moment", ["download_shard", "rotate"])
def test_the_second_of_two_rotations_is_refused(server, twins, folder, meanwhile, moment):
    here, there = twins
    files = len(server.stored())
    meanwhile(moment, lambda: there.rotate("m"))
    with pytest.raises(KeyMismatchError):
        here.rotate("m")
    assert len(server.stored()) == files
    assert_holds(server, there, "m", folder)
    carry(there, here)
    here.rotate("m")
    assert_holds(server, here, "m", folder)


def test_an_add_that_a_rotation_overtakes_is_refused_and_retried(server, twins, folder, meanwhile):
    (here, there), more = twins, batch(folder, 1)
    meanwhile("stage_shard", lambda: there.rotate("m"), after=True)
    with pytest.raises(KeyMismatchError):
        here.add(more, name="m", detach=True)
    assert_holds(server, there, "m", folder)
    carry(there, here)
    here.add(more, name="m", detach=True)
    assert_holds(server, here, "m", folder, more)


def test_two_adds_at_once_both_arrive(server, twins, folder, meanwhile):
    (here, there), batches = twins, [batch(folder, seed) for seed in (1, 2, 3, 4)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: here.add(each, name="m", detach=True), batches[:2]))
    meanwhile("change_contents", lambda: there.add(batches[2], name="m", detach=True))
    here.add(batches[3], name="m", detach=True)
    assert_holds(server, here, "m", folder, *batches)
    with pytest.raises(InputError, match="no record"):
        here.forget("m", batches[2], detach=True)
    carry(there, here)
    here.forget("m", batches[2], detach=True)
    here.forget("m", next(folder.glob("*/*")), detach=True)
    with pytest.raises(ConflictError, match="changed from another machine"):
        there.add(batches[0], name="m", detach=True)  # it must not send the forgotten ones again
    there.sync(folder, name="m", detach=True)
    assert_holds(server, there, "m", folder)


def test_two_homes_never_give_one_number_to_two_classes(server, twins, folder, meanwhile):
    here, there = twins
    amber = write_photos(folder.with_name("amber"), 2, 1, {"amber": (230, 200, 30)})
    teal = write_photos(folder.with_name("teal"), 2, 2, {"teal": (0, 130, 130)})
    meanwhile("change_contents", lambda: there.add(amber, name="m", detach=True))
    for attempt in (lambda: here.add(teal, name="m", detach=True), lambda: here.invite("m")):
        with pytest.raises(ConflictError, match="class was added"):
            attempt()
    carry(there, here)
    here.add(teal, name="m", detach=True)
    assert_holds(server, here, "m", folder, amber, teal)


def test_keys_exported_after_a_lost_swap_work(server, homes, folder, meanwhile):
    here, there = homes
    here.upload(folder, name="m", options=QUICK)
    with cut_off(meanwhile, "rotate"):
        here.rotate("m")
    carry(here, there)
    there.add(more := batch(folder, 1), name="m", detach=True)
    assert_holds(server, there, "m", folder, more)


def test_a_home_has_one_secret(server, twins, folder, tmp_path):
    with Owner(server.url, server.token, tmp_path / "new") as new, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: new.upload(folder, name=name, options=QUICK), "ab"))
        [secret] = {new.home.keys(name).cipher.key.secret for name in "ab"}
        carry(twins[0], new)
        for name in "ab":
            new.rotate(name)
            new.delete(name)
    os.utime(new.home.folder("m") / "keys.json", (0, 0))
    assert Home(tmp_path / "new").secret() == secret != new.home.keys("m").cipher.key.secret


@pytest.mark.parametrize("with_photos", [True, False])
def test_an_interrupted_upload_resumes_without_a_photo(
    server, homes, folder, meanwhile, with_photos
):
    owner = homes[0]
    with cut_off(meanwhile, "change_contents", after=False):
        owner.train(folder, name="m", options=QUICK, epochs=3, detach=True)
    keys, staged = owner.home.keys("m"), server.stored()
    moved = folder.rename(folder.with_name("moved"))
    with pytest.raises(InputError, match="changed or gone"):
        owner.train(name="m", detach=True)
    folder = moved if with_photos else moved.rename(folder)
    next(folder.rglob(owner.home.plan("m").photos[0].path.name)).unlink()
    model = owner.train(folder if with_photos else None, name="m", detach=True)
    assert (model.job.recipe.epochs, owner.home.keys("m")) == (3, keys)
    assert len(server.stored() - staged) == 1  # only its own shard was sent again
    assert_holds(server, owner, "m", folder)


def test_a_suspended_command_holds_others_up_only_briefly(server, twins, folder, monkeypatch):
    owner, more = twins[0], write_photos(folder.with_name("more"), 8, seed=1)
    process = commands.start((server.url, server.token, owner.home.root), "add", more)
    wait_for(lambda: len(owner.home.plan("m").photos) > 12, pause=0)
    os.kill(process.pid, signal.SIGSTOP)
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.5)
    try:
        with pytest.raises(ConflictError, match="suspended"):
            owner.rotate("m")
    finally:
        os.kill(process.pid, signal.SIGCONT)
        process.join()
    assert_holds(server, owner, "m", folder, more)


def test_random_commands_overlapping_and_killed(server, twins, folder, request):
    """Pass `--kills 50 -s` to pytest for more. In any order, a round's commands agree."""
    chance, owner, killed = random.Random(0), twins[0], []
    settings, splits = (server.url, server.token, owner.home.root), {}
    for turn in range(4 * request.config.getoption("kills")):
        train = {
            name
            for name, split in assert_holds(server, owner, "m", folder).items()
            if split == "train"
        }
        spare = chance.sample(sorted(p for p in folder.glob("*/*") if p.name in train), 3)
        work, forgotten = [], None
        for command in chance.sample(["add", "forget", "sync", "rotate"], chance.randint(2, 3)):
            path = folder
            if command == "add" or len(train) < 9:
                classes = COLOURS | {f"extra-{turn}": (99, 99, 99)} if turn % 5 == 0 else COLOURS
                shutil.copytree(
                    more := batch(folder, 10 + turn, classes=classes), folder, dirs_exist_ok=True
                )
                work.append(("add", more))
            if command == "forget":
                path = spare[0]
                forgotten = hashlib.sha256(path.read_bytes()).hexdigest().encode()
                path.unlink()
            elif command == "sync":
                spare[1].unlink()
                spare[2].rename(folder / chance.choice(list(COLOURS)) / spare[2].name)
            if command != "add":
                work.append((command, path))
        running = [(commands.start(settings, *each), each) for each in work]
        time.sleep(chance.uniform(0, 0.5))
        for process, _ in chance.sample(running, chance.randint(1, len(running))):
            process.kill()
        for process, each in running:
            process.join()
            if process.exitcode == -signal.SIGKILL:
                killed.append(each[0])
                commands.run(settings, *each)
            else:
                assert process.exitcode == 0, each
        for name, split in assert_holds(server, owner, "m", folder).items():
            assert splits.setdefault(name, split) == split
        assert not (forgotten and found_in(owner.home.root, forgotten))
        with server.http() as http:
            assert http.get("/v1/models/m/contents").json()["staged"] == []
    assert killed
    print(sorted(killed))
