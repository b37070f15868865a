"""Real architectures, made narrow, through both of PyTorch's exporters."""

import re
from functools import partial
from pathlib import Path

import pytest

import graph_checks as checks
from offramp_export.backbones.classifier import classifier_cut
from offramp_export.backbones.sources import load_backbone
from offramp_export.lanes.slicing import Slice

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
models = pytest.importorskip("torchvision.models")

exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
batches = pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])


def mobilenet():
    block = partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [
        block(16, 3, 16, 16, True, "RE", 2),
        block(16, 3, 32, 24, False, "RE", 2),
        block(24, 5, 48, 24, True, "HS", 1),
    ]
    return models.MobileNetV3(blocks, 32, num_classes=5)


def densenet():
    return models.DenseNet(8, (2, 2), 16, num_classes=5)


def convnext():
    block = models.convnext.CNBlockConfig
    return models.ConvNeXt([block(16, 32, 2), block(32, None, 1)], layer_scale=0.5, num_classes=5)


def reduced_dinov2():
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=96, patch_size=16
    )
    return transformers.Dinov2Model(config)


def exported(model, folder, dynamo, free, side=64):
    options = {}
    if free and dynamo:
        options["dynamic_shapes"] = ({0: "batch"},)
    elif free:
        options |= {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}
    example = torch.zeros(2 if free else 1, 3, side, side)
    torch.onnx.export(model.eval(), (example,), folder / "net.onnx", dynamo=dynamo, **options)
    return load_backbone(folder / "net.onnx")


def settled(build):
    """With batch norms that have seen data, so that the signal reaches the last layer."""
    torch.manual_seed(0)
    model = build()
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.rand(8, 3, 64, 64) * 2 - 1], model)
    return model


def pytorch_input(backbone):
    return torch.from_numpy(checks.normalised(backbone, checks.pixels(backbone)))


def assert_is_an_exit(features, exits):
    assert any(
        own.shape == features.shape and checks.error(own, features.numpy()) < 1e-3 for own in exits
    )


@exporters
@batches
@pytest.mark.parametrize("build", [mobilenet, densenet, convnext])
def test_a_cnn_is_cut_after_every_block(tmp_path, build, dynamo, free):
    model = settled(build)
    backbone = exported(model, tmp_path, dynamo, free)
    assert backbone.batchable
    assert backbone.geometry((32, 32))
    fp32, images = checks.network(backbone), checks.pixels(backbone)
    exits = checks.chained(checks.stages(fp32, backbone.cuts), images)
    with torch.no_grad():
        x = pytorch_input(backbone)
        logits = model(x).numpy()
        for name, block in model.features.named_children():
            x = block(x)
            if name != "conv0":  # its batch norm is folded in
                assert_is_an_exit(x.mean((2, 3)), exits)

    graph = Slice(fp32, backbone.size)
    whole = graph.giving([graph.features(*classifier_cut(backbone))])
    assert checks.error(checks.run(whole, images)[0], logits) < 1e-3

    ends = [cut for cut in backbone.cuts if cut.ends_block]
    checks.assert_chain_equals_whole(checks.network(backbone, "int8"), ends, tolerance=0.3)
    checks.assert_chain_equals_whole(checks.network(backbone, "fp16"), ends, tolerance=0.02)


def assert_exits_between_blocks(model, backbone):
    assert backbone.batchable
    stages = checks.stages(checks.network(backbone), backbone.cuts)
    exits = checks.chained(stages, checks.pixels(backbone))
    with torch.no_grad():
        result = model(pytorch_input(backbone), output_hidden_states=True)
    for tokens in result.hidden_states:
        assert_is_an_exit(tokens.mean(1), exits)
    assert checks.error(exits[-1], result.last_hidden_state.mean(1).numpy()) < 1e-3


@exporters
@batches
def test_a_transformer_is_cut_between_its_blocks(tmp_path, dynamo, free):
    model = settled(reduced_dinov2)
    backbone = exported(model, tmp_path, dynamo, free)
    assert_exits_between_blocks(model, backbone)
    ends = [cut for cut in backbone.cuts if cut.ends_block]
    checks.assert_chain_equals_whole(checks.network(backbone, "int8"), ends, tolerance=0.3)
    checks.assert_chain_equals_whole(checks.network(backbone, "fp16"), ends, tolerance=0.02)


@exporters
def test_dinov2_small(tmp_path, dynamo):
    model = pytest.importorskip("transformers").AutoModel.from_pretrained("facebook/dinov2-small")
    assert_exits_between_blocks(model, exported(model, tmp_path, dynamo, free=True, side=56))


def test_the_documented_recipe(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "backbones.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    model = settled(mobilenet)
    monkeypatch.setattr(models, "get_model", lambda name, weights: model)
    monkeypatch.chdir(tmp_path)
    exec(recipe, {})
    backbone = load_backbone("backbone.onnx")
    assert (backbone.size, backbone.batchable) == ((224, 224), True)
    assert backbone.geometry((96, 96))
    x = pytorch_input(backbone)
    with torch.no_grad():
        assert checks.error(checks.run(backbone.model, x.numpy())[0], model(x).numpy()) < 1e-3
