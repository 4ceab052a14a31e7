"""Owners' commands in real processes that start at once, so that they can be killed midway."""

import multiprocessing

from veilvit_owner import ConflictError, InputError, Owner
from veilvit_owner.workflow import upload

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["veilvit_owner.owner", "veilvit_owner.workflow.rotation"])


def start(*arguments):
    (process := _CONTEXT.Process(target=run, args=arguments)).start()
    return process


def run(settings, command, path):
    upload.SHARD_BYTES = 400_000
    with Owner(*settings) as owner:
        if command == "forget":
            try:
                owner.forget("m", path, detach=True)
            except InputError as error:
                assert "forgotten already" in error.message
        elif command == "rotate":
            with owner.home.changing("m"):  # or another command could queue a job in between
                try:
                    owner.cancel("m")
                except ConflictError as error:
                    assert "not training" in error.message
                owner.rotate("m")
        else:
            getattr(owner, command)(path, name="m", detach=True)
