"""Small versions of the audit's calibration: an attack that grows weak must fail here."""

import functools
import json

import numpy as np
import pytest
from PIL import Image
from skimage import data

from aligned import form
from parties import TINY
from veilvit_owner import Options, Reporter
from veilvit_owner.audit import jigsaw, repeated_views
from veilvit_owner.audit.attacks import Attacks, Budget
from veilvit_owner.audit.run import audit
from veilvit_owner.audit.scoring import Layouts, chance, key_recovered, neighbours_restored
from veilvit_owner.audit.symmetry import SIDE_AFTER, STEPS, turned_positions
from veilvit_owner.data.datasets import find_dataset
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.method.keys import make_keys
from veilvit_owner.reports.audit_report import save_audit
from veilvit_owner.workflow.pretrained import network_spec, plain_weights
from veilvit_shared.cipher.tiling import Tiling, turn
from veilvit_shared.photos.reading import read_photo

PAPER, MOSAIC = Options(scheme="paper").tiling(), Options().tiling()
TABLE_1 = [(0, 0), (0, 768), (49, 192), (98, 384), (196, 0), (196, 768)]
SMALL = Budget(
    photos=260,
    targets=30,
    neighbour_steps=300,
    placement_steps=100,
    solver=jigsaw.Effort(100, 300_000),
    bursts=2,
)


pytestmark = pytest.mark.usefixtures("seeded")


@functools.cache
def crops(size, count=80):
    """Stand-ins for a data set, where the real ones are absent."""
    random = np.random.default_rng(0)
    scenes = [
        load() for load in (data.chelsea, data.coffee, data.astronaut, data.immunohistochemistry)
    ]
    corners = [(s, *random.integers(np.array(s.shape[:2]) - 200)) for s in scenes * (count // 4)]
    return np.stack([read_photo(s[y : y + 200, x : x + 200], size) for s, y, x in corners])


def loose_tiles(cell, turned):
    return Tiling(scheme="mosaic", image_size=224, tile=16, cell=cell, turned=turned)


def attacks(photos, tiling, *fixed, **budget):
    return Attacks(photos, make_keys(tiling, *fixed)[1], SMALL._replace(**budget), Reporter())


def sample(folder, tiling):
    return draw_sample(
        find_dataset(folder).splits["train"], SMALL.photos, tiling, Reporter()
    ).pixels


def test_the_score_is_one_for_any_turn_of_the_truth_and_chance_for_a_shuffle():
    random = np.random.default_rng(0)
    places = random.permuted(np.tile(np.arange(100), (400, 1)), axis=1)
    truths = places[0].argsort()[turned_positions(10)]
    assert (neighbours_restored(Layouts(truths, truths), places[[0] * 8], 10) == 1).all()
    as_sent = np.tile(np.arange(100), (400, 1))
    restored = neighbours_restored(Layouts(as_sent, as_sent), places, 10)
    assert restored.mean() == pytest.approx(chance(10), abs=0.003)
    assert key_recovered(random.permutation(768), tuple(range(768)), any_turn=True) < 0.02
    swapped = np.roll(np.arange(768), 256)
    assert [key_recovered(swapped, tuple(range(768)), grey=g) for g in (False, True)] == [0, 1]
    assert key_recovered(random.permutation(768), tuple(range(768)), grey=True) < 0.02


@pytest.mark.parametrize("number", range(8))
@pytest.mark.parametrize("side", range(4))
def test_the_table_of_sides_agrees_with_the_ciphers_turns(number, side):
    def cell(step):
        return 4 + 3 * step[0] + step[1]

    assert turned_positions(3)[number, cell(STEPS[SIDE_AFTER[number, side]])] == cell(STEPS[side])


@pytest.mark.parametrize("fixed", TABLE_1)
@pytest.mark.slow
def test_paper_falls_in_every_row_of_table_1(fixed):
    model_key, cipher = make_keys(PAPER, *fixed)
    server = Attacks(crops(224), cipher, SMALL, Reporter())
    public = plain_weights(TINY, network_spec(TINY, PAPER, 2))
    matched = server.weight_matching(public, model_key).figures
    assert matched["model_key_recovered"] == 1
    assert matched["image_key_recovered"] == pytest.approx(1 - sum(fixed) / 964, abs=0.015)
    assert server.ciphertext_only().figures["neighbours_restored"] >= 0.95
    assert np.array_equal(server.known_plaintext().pictures, server.targets)


@pytest.mark.slow
def test_mosaics_pixel_key_falls_too():
    server = attacks(crops(MOSAIC.image_size), MOSAIC)
    assert server.ciphertext_only().figures["pixel_key_recovered"] > 0.5
    assert server.known_plaintext().figures["pixel_key_recovered"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("tiling", [MOSAIC, PAPER])
def test_the_pixel_key_of_grey_photos_falls_too(tiling):
    server = attacks(crops(tiling.image_size)[:40, ..., [1, 1, 1]], tiling)
    assert server.ciphertext_only().figures["pixel_key_recovered"] > 0.95
    assert server.known_plaintext().figures["pixel_key_recovered"] > 0.95


@pytest.mark.slow
def test_gapless_tiles_are_reassembled():
    server = attacks(crops(224), loose_tiles(16, False), targets=8, neighbour_steps=150)
    assert server.reassembly().restored.mean() >= 0.90


@pytest.mark.parametrize(
    ("photos", "cell", "turned", "least"),
    [
        ("flowers", 16, False, 0.90),
        ("flowers", 22, False, 0.28),
        ("cifar10", 22, False, 0.80),
        ("flowers", 22, True, 0.19),
    ],
)
def test_calibration_on_real_photos(unpack, photos, cell, turned, least):
    tiling = loose_tiles(cell, turned)
    assert attacks(sample(unpack(photos), tiling), tiling).reassembly().restored.mean() >= least


def test_the_default_withstands_the_attack_that_breaks_bare_tiles(unpack):
    tiling = Options().tiling(32)
    restored = attacks(sample(unpack("cifar10"), tiling), tiling).reassembly().restored
    assert 2 * chance(tiling.grid) < restored.mean() <= 0.20


@pytest.mark.slow
def test_aligned_images_are_placed():
    forms = np.stack([form(seed) for seed in range(60)])
    server = attacks(forms, MOSAIC, targets=8, neighbour_steps=20, placement_steps=300)
    placed = server.placement().restored.mean()
    assert placed > 1 / 3  # it levels off near 0.4, and chance is 0.03
    assert placed > 2 * server.reassembly().restored.mean()


@pytest.mark.slow
def test_a_burst_gives_away_more_than_one_view_unless_it_is_guarded():
    figures = attacks(crops(MOSAIC.image_size), MOSAIC, neighbour_steps=60).repeated_views().figures
    assert figures["from_a_burst"] > 2 * figures["from_one_view"]
    assert figures["from_a_guarded_burst"] < figures["from_one_view"] + 0.05


def test_copies_average_the_veil_away():
    cipher, [photo] = make_keys(MOSAIC)[1], crops(MOSAIC.image_size)[:1]
    copies = repeated_views.other_shots(photo, 0, np.random.default_rng(0))
    (tiles, *others), (places, turns) = cipher.unkeyed_tiles(np.stack([photo, *copies]))
    truth = turn(MOSAIC.cut(photo[None])[0, places[0]], turns[0]).astype(int)
    averaged = repeated_views.average(tiles, others)
    assert abs(averaged - truth).mean() < 0.7 * abs(tiles - truth).mean()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(crops(224)[:12]):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"<script>{number}.png")
    return tmp_path / "photos"


@pytest.mark.slow
def test_the_page_shows_the_worst_first_and_keeps_names_as_text(folder, tmp_path):
    budget = SMALL._replace(neighbour_steps=20, placement_steps=20, bursts=1)
    result = audit(folder, Options(backbone=TINY, keep_near_duplicates=True), budget=budget)
    page = save_audit(result, tmp_path / "out").read_text()
    assert "<script>" not in page
    assert page.count('src="data:image/png') == 3 * 6
    worst = result.paths[result.worst_cases.restored.argmax()]
    assert page.split("&lt;script&gt;")[1].startswith(worst.name.removeprefix("<script>"))
    assert "only 6 photos to learn from" in page
    assert json.loads((tmp_path / "out" / "audit.json").read_text()) == result.summary()
