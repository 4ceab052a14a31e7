import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from veilvit_owner import Options
from veilvit_owner.method.keys import make_keys
from veilvit_shared.cipher import Mosaic, Paper
from veilvit_shared.cipher.image_key import ImageKey
from veilvit_shared.cipher.mosaic import tint_deviations
from veilvit_shared.cipher.tiling import Tiling, turn
from veilvit_shared.errors import InputError
from veilvit_shared.photos import read_for
from veilvit_shared.protocol.backbones import ARCHITECTURES

PAPER, MOSAIC = Options(scheme="paper").tiling(), Options().tiling()
SLOPE = (np.indices((264, 264, 3)).T @ [0.3, 0.2, 20] + 50).T.astype(np.uint8)


def noise(count, size=224, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), np.uint8)


def test_paper_follows_its_formula_value_by_value():
    _, cipher = make_keys(Tiling(scheme="paper", image_size=8, tile=4, cell=4), 2, 10)
    [image] = images = noise(1, 8)
    [sent] = cipher.encrypt(images)
    for i, block in enumerate(cipher.key.blocks):
        for j, value in enumerate(cipher.key.values):
            channel, row, column = np.unravel_index(value, (3, 4, 4))
            assert sent[i, j] == image[block // 2 * 4 + row, block % 2 * 4 + column, channel]


@given(st.integers(2, 6), st.integers(1, 9), st.integers(0, 3), st.integers(0, 2**32))
def test_paper_decrypts(grid, patch, count, seed):
    _, cipher = make_keys(
        Tiling(scheme="paper", image_size=grid * patch, tile=patch, cell=patch), 2, 3
    )
    images = noise(count, grid * patch, seed)
    assert np.array_equal(cipher.decrypt(cipher.encrypt(images)), images)


def test_the_two_image_steps_commute():
    _, both = make_keys(PAPER, 49, 192)

    def only(**unmoved):
        cipher = Paper(tiling=PAPER, key=both.key.model_copy(update=unmoved))
        return lambda images: PAPER.paste(cipher.encrypt(images))

    blocks, values = only(values=tuple(range(768))), only(blocks=tuple(range(196)))
    images = noise(2)
    assert np.array_equal(blocks(values(images)), values(blocks(images)))
    assert np.array_equal(blocks(values(images)), PAPER.paste(both.encrypt(images)))


@pytest.mark.parametrize("fixed", [(0, 0), (0, 768), (49, 192), (98, 384), (196, 0), (196, 768)])
def test_an_image_is_equally_scrambled_whatever_is_fixed(fixed):
    key = make_keys(PAPER, *fixed)[1].key
    for order in (key.blocks, key.values):
        # A random order has about one position in place, and one pair still side by side.
        assert np.sum(np.array(order) == np.arange(len(order))) < 12
        assert np.sum(np.diff(order) == 1) < 12


def test_turns_are_the_eight_symmetries():
    tile = noise(1, 4)[0].transpose(2, 0, 1)
    expected = {np.rot90(t, k, (1, 2)).tobytes() for t in (tile, tile[:, ::-1]) for k in range(4)}
    assert {t.tobytes() for t in turn(np.stack([tile] * 8), np.arange(8))} == expected


def test_mosaic_sends_each_tile_once_and_nothing_from_the_gaps():
    tiling = Tiling(scheme="mosaic", image_size=224, tile=16, cell=22, turned=True)
    _, cipher = make_keys(tiling)
    [image] = images = noise(1)
    tiles = cipher.encrypt(images)[0][:, np.argsort(cipher.key.values)].reshape(100, 3, 16, 16)
    choices = cipher.unkeyed_tiles(images)[1]
    assert sorted(choices.places[0]) == list(range(100)) != list(choices.places[0])
    assert len(set(choices.turns[0])) > 4
    for tile, place, number in zip(tiles, choices.places[0], choices.turns[0], strict=True):
        top, left = 5 + 22 * (place // 10), 5 + 22 * (place % 10)
        source = image[top : top + 16, left : left + 16].transpose(2, 0, 1)
        assert np.array_equal(tile, turn(source[None], number[None])[0])


@given(st.integers(0, 2**32), st.integers(0, 7))
def test_a_standard_turn_leaves_no_trace_of_which_way_up_a_tile_was(seed, number):
    tiling = MOSAIC.model_copy(update={"tint": (0, 0), "grain": 0})
    cipher, [image] = make_keys(tiling)[1], noise(1, tiling.image_size, seed)
    other = turn(image.transpose(2, 0, 1)[None], np.array([number]))[0].transpose(1, 2, 0)
    sent = cipher.unkeyed_tiles(np.stack([image, other]))[0]
    first, second = ({tile.tobytes() for tile in tiles} for tiles in sent)
    assert len(first & second) >= tiling.tiles - 2  # a tie is settled at random


def test_tiles_without_a_slope_are_turned_at_random():
    tiling = MOSAIC.model_copy(update={"tint": (0, 0), "grain": 0})
    blank = np.zeros((1, tiling.image_size, tiling.image_size, 3), np.uint8)
    assert len(set(make_keys(tiling)[1].unkeyed_tiles(blank)[1].turns[0])) == 8


def test_mosaics_choices_rest_on_every_pixel_and_the_secret_alone():
    _, cipher = make_keys(MOSAIC)
    images = noise(3, MOSAIC.image_size)
    assert np.array_equal(cipher.encrypt(images)[1], cipher.encrypt(images[1:2])[0])

    def order(cipher, images):
        return cipher.unkeyed_tiles(images)[1].places[0].tolist()

    edited = images.copy()
    edited[0, 0, 0, 0] ^= 1  # a pixel that is never sent
    other = make_keys(MOSAIC)[1]
    same_secret = Mosaic(
        tiling=MOSAIC, key=other.key.model_copy(update={"secret": cipher.key.secret})
    )
    assert order(cipher, images) != order(cipher, edited)
    assert order(cipher, images) != order(other, images)
    assert order(cipher, images) == order(same_secret, images)


@pytest.mark.parametrize(
    ("standard", "digest"), [(False, "6b53eeab35f381ea"), (True, "540945adab757848")]
)
def test_mosaic_is_the_same_in_every_version(standard, digest):
    """A photo sent again after an upgrade must not give the server a second view."""
    key = ImageKey(blocks=(), values=tuple(range(767, -1, -1)), secret="ab" * 32)
    tiling = Tiling(
        scheme="mosaic", image_size=264, tile=16, cell=22, turned=True, tint=(0.3, 1), grain=4
    )
    tiling = tiling.model_copy(update={"standard_turns": standard})
    sent = Mosaic(tiling=tiling, key=key).encrypt(np.stack([SLOPE, data.astronaut()[:264, :264]]))
    assert hashlib.sha256(sent.tobytes()).hexdigest()[:16] == digest


def test_a_smooth_photo_is_tinted_and_a_busy_one_is_not():
    busy = np.kron(noise(1, 12)[0] // 2, np.ones((22, 22, 1), np.uint8)) + noise(1, 264)[0] // 2
    images = np.stack([SLOPE, busy])
    plain = MOSAIC.cut(images)
    smooth_tint, busy_tint = tint_deviations(plain, MOSAIC)
    assert smooth_tint[0] > 20
    assert not busy_tint.any()
    tiles, choices = make_keys(MOSAIC)[1].unkeyed_tiles(images)
    change = tiles.astype(int) - turn(plain[[[0], [1]], choices.places], choices.turns)
    tints = change.mean(axis=(2, 3, 4))
    assert tints[0].std() == pytest.approx(smooth_tint[0] / 3**0.5, rel=0.35)
    assert change[1].std() == pytest.approx(MOSAIC.grain, rel=0.05)


@given(st.sampled_from(sorted(ARCHITECTURES)), st.integers(1, 5000))
def test_every_default_tiling_fits_its_backbone_and_keeps_a_gap(architecture, side):
    options = Options(backbone=architecture)
    tiling = options.tiling(side)
    assert tiling.tiles <= Options(backbone=architecture, scheme="paper").tiling().tiles
    assert tiling.cell >= options.tiling().cell >= 1.35 * tiling.tile
    assert make_keys(tiling)[1].encrypt(noise(1, tiling.image_size)).shape[1] == tiling.tiles


def test_enlarged_photos_get_a_wider_gap_and_whole_pixels_in_each_cell():
    tiling = Options().tiling(32)
    assert tiling.cell > MOSAIC.cell
    stripes = np.tile(np.array([30, 220, 90], np.uint8), (32, 11))[:, :32]
    tiles = tiling.cut(read_for(tiling, stripes)[None])[0].astype(int)
    assert abs(tiles - tiles[0]).max() <= 1  # so no ripple tells them apart


def test_mosaics_key_gives_back_only_loose_tiles():
    cipher, images = make_keys(MOSAIC)[1], noise(2, MOSAIC.image_size)
    loose = MOSAIC.paste(cipher.unkeyed_tiles(images)[0])
    assert np.array_equal(cipher.decrypt(cipher.encrypt(images)), loose)


def test_what_cannot_be_done_is_refused():
    _, cipher = make_keys(MOSAIC)
    with pytest.raises(InputError, match="must be uint8"):
        cipher.encrypt(noise(1) / 255)
    with pytest.raises(ValueError, match="does not fit"):
        Paper(tiling=PAPER, key=cipher.key)
    with pytest.raises(ValueError, match="not a permutation"):
        ImageKey(blocks=(), values=(0, 0, 2), secret="0" * 64)


def test_a_photo_of_middling_detail_gets_more_tint_than_a_stored_tiling_gives():
    stored = Tiling(**MOSAIC.model_dump(exclude={"detailed"}))
    tiles = MOSAIC.cut(read_for(MOSAIC, data.astronaut())[None])
    assert tint_deviations(tiles, MOSAIC)[0, 0] > tint_deviations(tiles, stored)[0, 0] + 10
    assert (stored.format_version, MOSAIC.format_version) == (2, 3)
