"""From a folder of photos to a trained model. Testing is timed on neither side."""

import json
import time

from benchmarks.speed.bench import SMALL, Bench, baseline, compare, fused_is_faster


def measure(bench: Bench) -> None:
    sets = {
        "flowers": (bench.flowers, f"small-paper-{bench.flowers.name}"),
        "CIFAR-10": (bench.subset(bench.cifar10, train=150, test=100), "cifar10"),
    } | {other.name: (other, f"small-paper-{other.name}") for other in bench.others}
    fused = fused_is_faster(SMALL, "train")
    for title, (photos, name) in sets.items():
        if name in bench.skipped:
            continue
        ours, theirs = [], []
        for _ in range(bench.training_repeats):
            with bench.owner() as owner:
                if owner.home.has(name):
                    owner.delete(name)
                ours.append(bench.run("owner", "train", photos, "--name", name, "--scheme=paper"))
                accuracy = owner.evaluate(name, photos).accuracy
                while owner.status(name).served_info.preparing:  # it would slow the baseline
                    time.sleep(1)
            started = time.time()
            plain = json.loads(baseline("train", SMALL, photos, fused=fused).communicate()[0])
            theirs.append(plain["ended"] - started)
            print(f"{title}: accuracy {accuracy:.3f} against {plain['accuracy']:.3f}")
        compare(f"Training on {title}, paper", "s", ours, theirs, invert=True)
