"""Usage: python -m benchmarks.speed FLOWERS CIFAR10 [--only PART ...] [--work DIR]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed import changes, commands, gateway, local, memory, serving, training
from benchmarks.speed.bench import BASE, SMALL, Bench

from veilvit_owner.cli.demo import local_server

PARTS = {
    "training": training.measure,
    "serving": serving.measure,
    "gateway": gateway.measure,
    "local": local.measure,
    "memory": memory.measure,
    "commands": commands.measure,
    "changes": changes.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    for name in ("flowers", "cifar10"):
        parser.add_argument(name, type=Path, help="a folder with train and test splits")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--work", type=Path, help="keeps the served models for a later run")
    parser.add_argument(
        "--training-repeats", type=int, default=1, help="each takes 15 minutes or more"
    )
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="more such folders")
    parser.add_argument("--backbones", nargs="+", default=[SMALL, BASE], help="those to serve")
    parser.add_argument("--skip", nargs="+", default=[], help="models, such as mosaic-flowers")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (given.work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        with local_server(work / "server") as (url, token):
            photos = (given.flowers.absolute(), given.cifar10.absolute())
            bench = Bench(
                *photos,
                work,
                url,
                token,
                given.training_repeats,
                [each.absolute() for each in given.also],
                given.backbones,
                given.skip,
            )
            for part in given.only:
                print(f"\n== {part}", flush=True)
                PARTS[part](bench)


main()
