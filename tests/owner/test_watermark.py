import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from parties import COLOURS, NETWORK, TINY, Party
from veilvit_owner import Options
from veilvit_owner.experiments import disguises
from veilvit_owner.watermark.bits import BitKeys
from veilvit_owner.watermark.mark import Mark
from veilvit_owner.watermark.record import Record
from veilvit_owner.watermark.restoring import change_in, cosine
from veilvit_owner.watermark.verification import verify
from veilvit_owner.workflow.pretrained import find_backbone, plain_weights, public_weights
from veilvit_shared.errors import InputError
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.protocol.messages import NetworkSpec, Recipe
from veilvit_shared.training.examples import Examples
from veilvit_shared.training.loop import FineTuning

SPEC = NetworkSpec(**NETWORK)

pytestmark = pytest.mark.slow


def tuned(seed, start=None):
    """On its own dark and light tiles, with the early blocks frozen."""
    labels = np.arange(16) % 2
    tiles = np.random.default_rng(seed).integers(0, 150, (16, 4, 768)) + 99 * labels[:, None, None]
    start = start or plain_weights(TINY, SPEC)
    network = build_network(SPEC, {name: tensor.clone() for name, tensor in start.items()})
    examples = Examples(tiles.astype(np.uint8), labels)
    recipe = Recipe(epochs=1, batch_size=2, frozen_blocks=9, head_start="zero", learning_rate=1e-3)
    FineTuning(network, examples, examples, recipe, choose_hardware("fp32")).run()
    return dict(network.cpu().state_dict())


@pytest.fixture(scope="module")
def public():
    return public_weights(find_backbone(TINY))


@pytest.fixture(scope="module")
def own():
    return tuned(0)


@pytest.fixture(scope="module")
def mark(own, public):
    return Mark.make(own, public, seed=0)


def renamed(weights):
    return {f"t{n}": t.T if t.ndim == 2 else t for n, t in enumerate(reversed(weights.values()))}


def in_bare_int8(weights):
    return {
        name: (127 * t / t.abs().amax(1, keepdim=True)).round().char() if t.ndim == 2 else t
        for name, t in weights.items()
    }


@pytest.mark.parametrize(
    "disguise",
    [
        dict,
        lambda w: tuned(2, w),
        lambda w: disguises.with_new_head(w, 9),
        lambda w: disguises.pruned(w, 0.5),
        disguises.in_bf16,
        in_bare_int8,
        lambda w: disguises.noisy(w, 0.2),
        lambda w: (
            w
            | {n: t for n, t in plain_weights(TINY, SPEC).items() if re.match(r"blocks\.1[01]", n)}
        ),
        renamed,
        lambda w: public_weights(find_backbone(TINY)) | {f"pupil.{n}": t for n, t in w.items()},
        lambda w: disguises.pruned(disguises.reordered(build_network(SPEC, w)), 0.3),
    ],
)
def test_a_stolen_model_matches(mark, own, public, disguise):
    verdict = mark.compare(disguise(own), public)
    assert verdict.match
    assert verdict.bit_error_rate < 0.02


def test_reordering_changes_the_weights_and_not_the_answers(own):
    network, tiles = build_network(SPEC, own), torch.rand(2, 4, 768)
    moved = disguises.reordered(network)
    assert not torch.equal(moved["blocks.11.mlp.fc1.weight"], own["blocks.11.mlp.fc1.weight"])
    torch.testing.assert_close(build_network(SPEC, moved)(tiles), network(tiles), atol=1e-4, rtol=0)


def test_innocent_models_do_not_match(mark, own, public):
    cnn = {f"conv{n}.weight": torch.randn(64, 64, 3, 3) for n in range(5)}
    longer = disguises.shrunk(tuned(4), public, mark.probes, 10)
    far_longer = (longer, disguises.noisy(tuned(5), 0.3))
    pruned_base = disguises.pruned(public, 0.5)
    for suspect in (public, pruned_base, disguises.randomised(own), cnn, tuned(3), *far_longer):
        verdict = mark.compare(suspect, public)
        assert not verdict.match
        assert verdict.bit_error_rate > 0.2


def test_rounding_does_not_hide_a_faint_mark_or_make_one(own, public):
    def faint(weights):
        return public | {n: public[n].lerp(weights[n], 0.2) for n in public if "blocks" in n}

    mark = Mark.make(faint(own), public, seed=0)
    verdict = mark.compare(disguises.in_int8(faint(own)), public)
    assert verdict.match
    for innocent in (public, faint(tuned(3))):
        assert mark.compare(disguises.in_int8(innocent), public).bit_error_rate > 0.2


def test_random_keys_read_half_the_bits(mark):
    other = BitKeys.draw(len(mark.own), np.random.default_rng(1))
    rate = other._replace(bits=mark.keys.bits).bit_error_rate(mark.own)
    assert rate == pytest.approx(0.5, abs=0.07)


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_the_change_is_found_under_any_order_and_scale(seed, move_rows, move_columns):
    random = torch.Generator().manual_seed(seed)
    public, change, gains = torch.randn(3, 96, 64, generator=random)
    found = (public + 0.01 * change) * (1 + gains[:, :1].abs() / 4)
    found = found[torch.randperm(96, generator=random)] if move_rows else found
    found = found[:, torch.randperm(64, generator=random)] if move_columns else found
    assert cosine(change_in({"w": found}, "w", public).matrix, change) > 0.95
    assert change_in({"w": change}, "w", public) is None


def test_what_can_not_be_compared_gets_no_verdict(mark, own, public):
    early = {f"module.{name}": t for name, t in own.items() if name.startswith("blocks.1.")}
    packed = {f"q{n}": torch.zeros(96, 192, dtype=torch.uint8) for n in range(9)}
    for suspect, cause in ((early, "lacks most"), (packed, "packed"), ({}, "too few")):
        with pytest.raises(InputError, match=cause):
            mark.compare(suspect, public)


def test_keys_that_match_anything_are_refused(mark, public):
    deaf = mark.keys._replace(a=0 * mark.keys.a, bits=torch.ones_like(mark.keys.bits))
    rigged = replace(mark, keys=deaf)
    with pytest.raises(InputError, match="don't trust"):
        rigged.compare(public, public)
    repeated = {
        n: p._replace(inputs=p.inputs[:, :1].expand(-1, 34)) for n, p in mark.probes.items()
    }
    assert mark.is_sound
    assert not replace(mark, probes=repeated).is_sound
    assert not replace(mark, strengths=mark.strengths * torch.nan).is_sound


def test_a_model_with_only_a_head_of_its_own_is_not_marked(public):
    with pytest.raises(InputError, match="only its head"):
        Mark.make(public, public, seed=0)


def test_from_registering_to_an_arbiter(owner, server, photos, tmp_path, own):
    options = Options(backbone=TINY, patch_size=32)
    owner.train(photos, name="marked", options=options, epochs=1)
    owner.download("marked", before := tmp_path / "before")
    home = owner.home.folder("marked").parents[1]
    cli = Party("owner", tmp_path, server=server.url, token=server.token, home=home)
    made = cli.json("watermark", "register", "marked", photos)
    assert str(owner.register_watermark("marked").record) == made["record"]
    owner.download("marked", after := tmp_path / "after")
    torch.testing.assert_close(load_file(before), load_file(after), rtol=0, atol=0)

    cli.json("watermark", "export", "marked", "--out", exported := tmp_path / "a.watermark")
    keys, content = owner.home.keys("marked"), exported.read_bytes()
    assert not any(s.encode() in content for s in (keys.cipher.key.secret, keys.key_id, *COLOURS))
    assert Record.load(exported).header.model_hash not in json.dumps(made["commitment"])
    owner.download("marked", plain := tmp_path / "plain", decrypt=True)
    owner.delete("marked")
    assert len(owner.home.watermarks("marked")) == 1
    arbiter = Party("owner", tmp_path, home="empty")
    published = ("--commitment", made["commitment_file"])
    found = arbiter.json("watermark", "verify", exported, plain, *published)
    assert (found["match"], found["bit_error_rate"], found["identical"]) == (True, 0, True)
    assert "No watermark" in arbiter.error("watermark", "verify", "marked", plain)

    save_file(own, innocent := tmp_path / "innocent")
    assert not verify([exported], innocent).verdict.match
    (other := tmp_path / "other.json").write_text(
        json.dumps(made["commitment"] | {"digest": "0" * 64})
    )
    with pytest.raises(InputError, match="another record"):
        verify([exported], plain, other)
    with safe_open(exported, "pt") as file:
        tensors, metadata = load_file(exported), file.metadata()
    backdated = json.dumps(made["commitment"] | {"made": "2001-01-01T00:00:00Z"})
    for more, said in (({"d": tensors["d"] * 2}, {}), ({}, {"commitment": backdated})):
        save_file(tensors | more, forged := tmp_path / "forged", metadata | said)
        with pytest.raises(InputError, match="altered"):
            verify([forged], plain)
    with pytest.raises(InputError, match="not a watermark record"):
        verify([plain], plain)
    save_file(own | {"norm.bias": torch.tensor([torch.nan])}, broken := tmp_path / "broken")
    for suspect, cause in (
        (broken, "not finite"),
        (other, "not a safetensors"),
        (home, "not a file"),
    ):
        with pytest.raises(InputError, match=cause):
            verify([exported], suspect)
