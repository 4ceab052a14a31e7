"""The experiments at a toy scale: patches of 32 px, or a few photos and one epoch."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from parties import TINY, Party, write_photos
from veilvit_owner import Options, Reporter
from veilvit_owner.data.photo_files import photos_under
from veilvit_owner.experiments import runs as runs_module
from veilvit_owner.experiments.adversarial import ThroughCipher, adversarial, craft
from veilvit_owner.experiments.inputs import conventional, draw_photos, seeded_keys
from veilvit_owner.experiments.runs import Runs
from veilvit_owner.experiments.sweep import recommend, sweep
from veilvit_owner.experiments.table1 import check_claims, table1
from veilvit_owner.experiments.watermarks import watermarks
from veilvit_owner.workflow.recipes import thesis_recipe
from veilvit_shared.intervals import Measured
from veilvit_shared.photos.reading import read_for
from veilvit_shared.protocol.backbones import ARCHITECTURES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("flat"), 5)


@pytest.fixture(scope="module")
def drawn(source):
    return draw_photos(source, 15, 3, Reporter())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def small_images(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, TINY, replace(ARCHITECTURES[TINY], grid=4))


def test_a_flat_folder_is_divided_the_same_way_each_time(source, drawn):
    def paths(photos):
        return [[photo.path for photo in split] for split in photos[:3]]

    assert paths(draw_photos(source, 15, 3, Reporter())) == paths(drawn)
    assert [len(split) for split in drawn[:3]] == [9, 3, 3]
    assert len({path for split in paths(drawn) for path in split}) == 15


def test_conventional_keys_move_so_many_positions_and_leave_the_model_plain(drawn):
    keys = conventional(seeded_keys(Options(scheme="paper"), drawn), 49, 192)
    for order, moved in ((keys.cipher.key.blocks, 49), (keys.cipher.key.values, 192)):
        assert np.sum(order != np.arange(len(order))) == moved
    assert keys.model_key.values == tuple(range(768))


def test_an_interrupted_run_goes_on_to_the_same_weights(drawn, tmp_path, monkeypatch, small_images):
    class Interrupting(Reporter):
        steps = 0

        def progress(self, task, fraction, seconds_left=None):
            self.steps += task == "t"
            if task == "t" and self.steps == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr(runs_module, "CHECKPOINT_SECONDS", 0)
    job = ("t", seeded_keys(Options(backbone=TINY), drawn), thesis_recipe(3), drawn)
    whole = Runs(tmp_path / "whole").train(*job, from_scratch=True)
    broken = Runs(tmp_path / "broken", reporter := Interrupting())
    with pytest.raises(KeyboardInterrupt):
        broken.train(*job, from_scratch=True)
    for _ in range(2):
        resumed = broken.train(*job, from_scratch=True)
        assert reporter.steps == 4
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict())


def test_table1_has_six_rows_beside_the_papers(runs, drawn, small_images):
    files = table1(runs, drawn, TINY, "default", 1, [6]).save(runs.out)
    saved = json.loads(files[1].read_text())
    counts = [(row["blocks"], row["values"]) for row in saved["rows"]]
    assert counts == [(0, 0), (0, 768), (4, 192), (8, 384), (16, 0), (16, 768)]
    assert saved["rows"][0]["proposed_(fixed)"] == saved["plain"]
    assert saved["plain"]["low"] < saved["plain"]["value"] == 1
    assert {size: len(lost) for size, lost in saved["losses"].items()} == {"9": 6, "6": 6}
    assert "0.8456" in files[0].read_text()
    assert Image.open(files[2]).width > 500


def test_claims_are_checked_against_the_intervals():
    def found(*rights):
        plain, *rows = (Measured.of(right, 10_000) for right in rights)
        return [line.partition(": ")[2] for line in check_claims(plain, rows, rows)[:3]]

    fits = "fits the intervals."
    assert found(9904, 9909, 9876, 9875, 9822, 9814, 8456) == [fits, "agrees.", fits]
    assert found(9904, 9000, 9876, 5000, 9822, 9814, 8456) == ["disagrees."] * 3
    assert found(*[9000] * 7)[1] == "too close to tell."


@pytest.mark.parametrize("scheme", ["paper", "mosaic"])
def test_attacks_go_through_the_real_cipher_and_stay_in_range(runs, drawn, small_images, scheme):
    keys = seeded_keys(Options(backbone=TINY, scheme=scheme), drawn)
    model = runs.train(
        scheme, keys, thesis_recipe(1).model_copy(update={"head_start": "fitted"}), drawn
    )
    photos = np.stack([read_for(keys.cipher.tiling, photo.path) for photo in drawn.test])
    labels = np.array(keys.labels(photo.label for photo in drawn.test))

    def served(pixels):
        return torch.tensor(model.network.logits(keys.cipher.encrypt(pixels), runs.hardware))

    images = torch.tensor(photos, device=runs.hardware.device).permute(0, 3, 1, 2).float()
    torch.testing.assert_close(ThroughCipher(model)(images).cpu(), served(photos), atol=0.3, rtol=0)
    crafted = craft(model, photos, labels, steps=4)
    assert np.abs(crafted.astype(int) - photos).max() == 8
    before, after = (
        torch.nn.functional.cross_entropy(served(each), torch.tensor(labels))
        for each in (photos, crafted)
    )
    assert after > 2 * before


def test_adversarial_has_a_row_for_each_victim(runs, drawn, small_images):
    rows = adversarial(runs, drawn, TINY, "default", 1, steps=1).rows
    assert [row["victim"] for row in rows][::2] == ["0, 0 fixed", "8, 384 fixed", "mosaic"]
    assert rows[0]["true_key"].value <= rows[0]["clean"].value == 1


def test_a_sweep_takes_sizes_that_do_not_divide(runs, source, drawn, small_images):
    found = sweep(runs, source, drawn, Options(backbone=TINY), [21, 9], epochs=1, with_audit=False)
    assert [row["sent"] for row in found.rows] == ["6 × 6 tiles of 9 px", "3 × 3 tiles of 21 px"]
    assert f"--patch-size {found.summary()['recommended_patch_size']}" in found.notes[1]
    assert "none was audited" in found.notes[-1]


def test_a_recommendation_puts_privacy_first_then_accuracy_then_speed():
    sizes = {2: (900, 90, 0.18), 4: (895, 50, 0.19), 6: (850, 20, 0.18), 8: (950, 10, 0.4)}
    rows = [
        {"patch_size": s, "accuracy": Measured.of(a, 1000), "query_ms": q, "neighbours_restored": n}
        for s, (a, q, n) in sizes.items()
    ]
    assert recommend(rows, 1000) == 4


def test_the_watermark_table(runs, small_images, tmp_path):
    photos = draw_photos(write_photos(tmp_path, 11), 33, 3, Reporter())
    other = photos._replace(train=photos.train[::-1], classes=photos.classes[::-1])
    rows = watermarks(runs, photos, other, [Options(backbone=TINY, scheme="paper")], 1, 3).rows
    by_kind = {row["suspect"]: row for row in rows}
    assert by_kind["Under another key"]["matches"] == by_kind["Pruned by 50%"]["matches"] == 1
    assert by_kind["The public base"]["matches"] == 0
    assert by_kind["The public base"]["as_published"] < 0.1
    assert by_kind["All layers reset to the public ones"]["matches"] == 0
    assert by_kind["The last half of the layers reset"]["matches"] == 1


def test_figure4_and_bad_input_from_the_command_line(source, tmp_path):
    cli = Party("owner", tmp_path)
    rows = cli.json("reproduce", "figure4", next(photos_under(source)))["rows"]
    in_place = [(row["blocks_in_place"], row["values_in_place"]) for row in rows]
    assert in_place[:3] == [(196, 768), (0, 0), (128, 512)]
    assert max(in_place[3] + in_place[4]) < 10
    assert Image.open(tmp_path / "veilvit-experiments" / "figure4.png").width > 5 * 224
    assert "like 12,16" in cli.error("sweep", source, "--patch-sizes", "4;x")
