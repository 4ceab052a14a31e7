import random

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from veilvit_owner import Options
from veilvit_owner.method.keys import make_keys, restricted_pair
from veilvit_shared.errors import InputError


@given(st.integers(0, 800), st.data(), st.integers(0, 2**32))
def test_a_restricted_pair_fixes_exactly_its_count(size, data, seed):
    fixed = data.draw(st.integers(0, size))
    assume(fixed != size - 1)
    m, g = restricted_pair(size, fixed, random.Random(seed))
    assert sorted(m) == sorted(g) == list(range(size))
    kept = {i for i in range(size) if m[i] == i}
    assert len(kept) == fixed
    assert all(g[i] == m[i] for i in range(size) if i not in kept)
    assert {g[i] for i in kept} == kept


def test_the_papers_example_is_one_of_the_pairs_of_five_with_three_fixed():
    source = random.Random(0)
    pairs = {restricted_pair(5, 3, source) for _ in range(2000)}
    assert len(pairs) == 10 * 6  # choices of positions × orders among them
    assert ((2, 1, 0, 3, 4), (2, 4, 0, 1, 3)) in pairs


@pytest.mark.parametrize("fixed", [-1, 4, 6])
def test_impossible_counts_are_refused(fixed):
    with pytest.raises(ValueError, match="can't fix"):
        restricted_pair(5, fixed, random.Random(0))


def test_keys_do_not_depend_on_a_seed_and_do_not_print():
    made = []
    for _ in range(2):
        random.seed(0)
        made.append(make_keys(Options(scheme="paper").tiling()))
    (model_key, first), (_, second) = made
    assert first.key.values != second.key.values
    assert first.key.secret != second.key.secret
    assert repr(first.key) + repr(model_key) == "ImageKey()ModelKey()"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fixed_blocks": 49}, "no meaning in mosaic"),
        ({"scheme": "paper", "fixed_blocks": 195}, "nowhere to move"),
        ({"fixed_pixels": 769}, "0 to 768"),
        ({"scheme": "aes"}, "Unknown scheme"),
        ({"backbone": "vit_smal_patch16_224"}, "such as vit_small_patch16_224"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        Options(**options)
