import numpy as np
import pytest
import timm
import torch
from skimage import data

from parties import TINY
from veilvit_owner import Options
from veilvit_owner.keystore.records import Normalisation
from veilvit_owner.method.keys import ModelKey, make_keys
from veilvit_owner.method.model_cipher import (
    EMBEDDING,
    decrypt_model,
    encrypt_model,
)
from veilvit_owner.workflow.pretrained import (
    fetch,
    find_backbone,
    fold_normalisation,
    network_spec,
    plain_weights,
    unfold_normalisation,
)
from veilvit_shared.cipher.image_key import ImageKey
from veilvit_shared.errors import InputError
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.protocol.backbones import ARCHITECTURES
from veilvit_shared.protocol.messages import Recipe
from veilvit_shared.training.examples import Examples
from veilvit_shared.training.loop import FineTuning

FP32 = choose_hardware("fp32")
PAPER = Options(scheme="paper").tiling()
IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))
IMAGES = np.stack([read_photo(load(), 224) for load in (data.chelsea, data.coffee)])


def timm_logits(vit, normalisation):
    mean, deviation = torch.tensor([normalisation.mean, normalisation.deviation])
    with torch.no_grad():
        return vit.eval()(((torch.tensor(IMAGES) / 255 - mean) / deviation).permute(0, 3, 1, 2))


def served_logits(spec, weights, tiles):
    network = build_network(spec, weights).to(FP32.device).eval()
    return torch.tensor(network.logits(tiles, FP32))


def tiny(classes=1000):
    spec = network_spec(TINY, PAPER, classes)
    weights = plain_weights(TINY, spec)
    head = torch.randn(classes, 192, generator=torch.Generator().manual_seed(0)) / 10
    return spec, weights | {"head.weight": head}


def test_the_papers_five_by_five_example():
    m, g = np.array([3, 2, 1, 4, 5]) - 1, np.array([3, 5, 1, 2, 4]) - 1
    weights = {
        EMBEDDING: torch.tensor([[10.0, 20, 30, 40, 50]]),
        "pos_embed": torch.arange(6.0).view(1, 6, 1),
    }
    encrypted = encrypt_model(weights, ModelKey(blocks=m.tolist(), values=m.tolist()))
    assert encrypted[EMBEDDING].tolist() == [[30, 20, 10, 40, 50]]
    assert encrypted["pos_embed"].flatten().tolist() == [0, 3, 2, 1, 4, 5]
    # Decryption puts row j at g[j].
    key = ImageKey(blocks=g.tolist(), values=g.tolist(), secret="0" * 64)
    decrypted = decrypt_model(encrypted, key)
    assert decrypted[EMBEDDING].tolist() == [[10, 40, 30, 50, 20]]
    assert decrypted["pos_embed"].flatten().tolist() == [0, 1, 4, 3, 5, 2]


@pytest.mark.parametrize("backbone", [TINY, "vit_small_patch14_dinov2"])
def test_with_nothing_fixed_logits_equal_plain_timms_on_pretrained_weights(backbone):
    pretrained, tiling = (
        find_backbone(backbone),
        Options(scheme="paper", backbone=backbone).tiling(),
    )
    overlay = {"file": fetch(pretrained), "custom_load": False}
    vit = timm.create_model(
        backbone, pretrained=True, pretrained_cfg_overlay=overlay, img_size=224, num_classes=1000
    )
    config = vit.pretrained_cfg
    expected = timm_logits(vit, Normalisation(mean=config["mean"], deviation=config["std"]))
    spec = network_spec(backbone, tiling, 1000)
    weights = plain_weights(backbone, spec) | vit.head.state_dict(prefix="head.")
    model_key, cipher = make_keys(tiling)
    encrypted = encrypt_model(weights, model_key)
    assert model_key.values == cipher.key.values
    found = served_logits(spec, encrypted, cipher.encrypt(IMAGES))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    wrong = served_logits(spec, encrypted, make_keys(tiling)[1].encrypt(IMAGES))
    assert (wrong - expected).abs().max() > 1


@pytest.mark.parametrize(
    "architecture",
    [
        "vit_small_patch8_224",
        "vit_small_patch32_224",
        "vit_small_patch14_reg4_dinov2",
        "deit3_small_patch16_224",
    ],
)
@pytest.mark.slow
def test_other_patch_sizes_and_prefixes_cancel_too(architecture):
    torch.manual_seed(0)
    vit = timm.create_model(architecture, num_classes=7, img_size=224)
    for name, parameter in vit.named_parameters():
        if name.endswith("gamma"):  # it starts so small that the image would not matter
            parameter.data.fill_(1)
    tiling = Options(scheme="paper", backbone=architecture).tiling()
    model_key, cipher = make_keys(tiling)
    encrypted = encrypt_model(fold_normalisation(vit.state_dict(), IMAGENET), model_key)
    found = served_logits(network_spec(architecture, tiling, 7), encrypted, cipher.encrypt(IMAGES))
    torch.testing.assert_close(found, timm_logits(vit, IMAGENET), atol=1e-4, rtol=0)
    assert (found[0] - found[1]).abs().max() > 0.01


@pytest.mark.slow
def test_every_allowed_architecture_has_timms_tensors():
    for architecture, geometry in ARCHITECTURES.items():
        with torch.device("meta"):
            model = timm.create_model(
                architecture, num_classes=2, img_size=geometry.image_size, weight_init="skip"
            )
        tiling = Options(scheme="paper", backbone=architecture).tiling()
        network = build_network(network_spec(architecture, tiling, 2))
        shapes = [
            {name.replace("head.fc", "head"): t.shape for name, t in m.state_dict().items()}
            for m in (model, network)
        ]
        assert shapes[0] == shapes[1], architecture
        assert model.global_pool == {"token": "token", "mean": "avg"}[geometry.ordered_pooling]
        assert model.patch_embed.patch_size[0] == geometry.patch
        assert len(network.layer_names()) == geometry.depth


def test_with_everything_fixed_the_model_is_untouched():
    _, weights = tiny()
    encrypted = encrypt_model(weights, make_keys(PAPER, 196, 768)[0])
    assert all(torch.equal(encrypted[name], tensor) for name, tensor in weights.items())


def test_in_between_there_is_a_mismatch_and_decryption_keeps_it():
    spec, weights = tiny()
    model_key, cipher = make_keys(PAPER, 49, 192)
    encrypted = encrypt_model(weights, model_key)
    plain_tiles = PAPER.cut(IMAGES).reshape(2, 196, 768)
    served = served_logits(spec, encrypted, cipher.encrypt(IMAGES))
    assert (served - served_logits(spec, weights, plain_tiles)).abs().max() > 0.5
    decrypted = served_logits(spec, decrypt_model(encrypted, cipher.key), plain_tiles)
    torch.testing.assert_close(decrypted, served, atol=1e-3, rtol=0)


def test_unfolding_undoes_folding():
    _, weights = tiny()
    back = unfold_normalisation(fold_normalisation(weights, IMAGENET), IMAGENET)
    torch.testing.assert_close(back, weights, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_encrypted_fine_tuning_is_the_encrypted_form_of_plain_fine_tuning():
    spec, start = tiny(classes=2)
    model_key, cipher = make_keys(PAPER)
    images = np.concatenate([IMAGES, IMAGES[:, ::-1], IMAGES[:, :, ::-1]])
    recipe = Recipe(epochs=1, batch_size=2)

    def tuned(weights, tiles):
        examples = Examples(tiles, np.array([0, 1] * 3))
        network = build_network(spec, {name: t.clone() for name, t in weights.items()})
        FineTuning(network, examples, examples, recipe, FP32).run()
        return network.cpu().state_dict()

    plainly = tuned(start, PAPER.cut(images).reshape(6, 196, 768))
    secretly = tuned(encrypt_model(start, model_key), cipher.encrypt(images))
    expected = encrypt_model(plainly, model_key)
    for name in start:
        # Softmax ignores the attention keys' bias, so Adam moves that by rounding noise alone.
        if not name.endswith("qkv.bias"):
            learned = (plainly[name] - start[name]).norm()
            assert (secretly[name] - expected[name]).norm() < 0.02 * learned, name


def test_an_unknown_tag_lists_the_known_ones():
    with pytest.raises(InputError, match=r"vit_small_patch16_224\.dino"):
        find_backbone("vit_small_patch16_224.dinosaur")
