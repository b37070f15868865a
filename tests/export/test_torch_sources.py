"""timm, Transformers and PyTorch modules, against PyTorch itself."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from msgspec import structs
from PIL import Image

import graph_checks as checks
import offramp
from offramp_export import export
from offramp_export.backbones.classifier import class_names, classifier_cut
from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.backbones.sources import load_backbone
from offramp_export.lanes.exits import Lane
from offramp_export.lanes.slicing import Slice
from offramp_export.plan.candidates import candidate_exits, smaller_lanes

pytestmark = pytest.mark.slow
torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")

CONVOLUTIONAL = [
    "convmixer_768_32", "convnext_atto", "cs3darknet_s", "densenet121", "dla34", "efficientnet_b0",
    "fasternet_t0", "ghostnet_050", "hgnetv2_b0", "inception_next_atto", "lcnet_050",
    "mobilenetv2_050", "mobilenetv3_small_050", "mobilenetv4_conv_small", "poolformer_s12",
    "regnety_002", "repvgg_a0", "resnet10t", "rexnet_100", "starnet_s050", "tf_efficientnetv2_b0",
]  # fmt: skip
WITH_TOKENS = ["vit_tiny_patch16_224", "deit3_small_patch16_224"]
OF_ONE_SIZE = ["mobilevit_xxs", "resmlp_12_224", "swin_tiny_patch4_window7_224"]


def random_network(name):
    """Its batch norms have seen data, and none starts at zero, so that every layer counts."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10)
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.ndim == 1 and x.abs().max() < 1e-3):
            weight.uniform_(0.1, 0.3)
        torch.optim.swa_utils.update_bn(
            [torch.rand(4, *model.pretrained_cfg["input_size"]) * 2 - 1], model
        )
    return model.eval()


def scores_through(network, cuts, size, images):
    """Every stage in turn, and then the classifier."""
    value, backbone = images, network.backbone
    for graph in checks.stages(network, cuts, size):
        value = checks.run(graph, value)[0]
    graph = Slice(network, size, cuts[-1])
    return checks.run(graph.giving([graph.features(*classifier_cut(backbone))]), value)[0]


@pytest.mark.parametrize("name", [*CONVOLUTIONAL, *WITH_TOKENS, *OF_ONE_SIZE])
def test_an_architecture_is_cut_sliced_and_shrunk(name):
    model = random_network(name)
    backbone = load_backbone(model)
    network, images = checks.network(backbone), checks.pixels(backbone, 2)
    cuts = [exit.cut for exit in candidate_exits(Lane.native(backbone), "average")]
    assert len(cuts) >= 4 and cuts[-1] is backbone.cuts[-1] and backbone.batchable
    assert not any("/" in cut.name for cut in cuts)
    with torch.no_grad():  # in FP32, PyTorch's own rounding can use up the tolerance
        given = torch.from_numpy(checks.normalised(backbone, images)).double()
        expected = copy.deepcopy(model).double()(given).numpy()
    assert checks.error(scores_through(network, cuts, backbone.size, images), expected) < 1e-3
    if name in OF_ONE_SIZE:
        return

    lane = smaller_lanes(backbone, 96)[0]
    graph = Slice(network, lane.size)
    (small,) = checks.run(graph.giving([graph[backbone.image.name]]), images)
    if name in WITH_TOKENS:
        table, extra = model.pos_embed.detach(), 0 if model.no_embed_class else 1
        grid = [side // 16 for side in lane.size]
        resampled = timm.layers.resample_abs_pos_embed(
            table, grid, num_prefix_tokens=extra, antialias=False
        )
        model.set_input_size(lane.size)
        model.pos_embed.data = resampled
    with torch.no_grad():
        expected = model.forward_features(torch.from_numpy(small))
    expected = expected.mean(1) if expected.ndim == 3 else expected.mean((2, 3))
    last = checks.chained(checks.stages(network, cuts, lane.size), images)[-1]
    assert checks.error(last, expected.numpy()) < 1e-3


def photos(folder):
    random = np.random.default_rng(0)
    for number, size in enumerate([(300, 200), (231, 517), (224, 224), (97, 120), (1500, 1100)]):
        cells = Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8))
        cells.resize(size).save(path := folder / f"{number}.jpg")
        yield path


def brought(spec):
    backbone = load_backbone(spec)
    recipe = structs.replace(make_recipe(backbone), **backbone.framing._asdict())

    def inputs(path):
        return ((recipe.read(path) - recipe.mean) / recipe.std).transpose(2, 0, 1)

    return backbone, inputs


def test_timm_brings_its_pixels_classes_and_layer_names(tmp_path):
    backbone, inputs = brought("timm:resnet18.a1_in1k")
    config = timm.data.resolve_model_data_config(timm.create_model("resnet18.a1_in1k"))
    for path in photos(tmp_path):
        expected = timm.data.create_transform(**config)(Image.open(path))
        np.testing.assert_allclose(inputs(path), expected, atol=1e-4)
    assert class_names(backbone, classifier_cut(backbone)[0], None)[1].startswith("goldfish")
    assert "layer3.1" in [cut.name for cut in backbone.cuts if cut.ends_block]


@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_transformers_brings_its_pixels_and_runs_small(tmp_path, repository):
    backbone, inputs = brought(f"transformers:{repository}")
    processor = pytest.importorskip("transformers").AutoImageProcessor.from_pretrained(repository)
    for path in list(photos(tmp_path))[2:3]:
        expected = processor(Image.open(path), return_tensors="pt")["pixel_values"][0]
        np.testing.assert_allclose(inputs(path), expected, atol=0.04)  # it resizes with PyTorch
    assert [lane.cuts for lane in smaller_lanes(backbone, 64)] == [backbone.cuts] * 4


def test_a_module_is_exported_and_left_as_it_was(train, held_out_paths, tmp_path):
    convolutions = [torch.nn.Conv2d(width, 16, 3, 2) for width in (3, 16)]
    module = torch.nn.Sequential(*(x for each in convolutions for x in (each, torch.nn.ReLU())))
    export(module, train, tmp_path / "out", input_size=96, preprocess="inception", exits="last")
    labels = [each.label for each in offramp.load(tmp_path / "out").predict_many(held_out_paths)]
    assert np.mean([x == y.parent.name for x, y in zip(labels, held_out_paths, strict=True)]) > 0.7
    assert module.training


def test_it_needs_no_tensorflow():
    program = (
        "import sys; sys.modules.update(tensorflow=None, keras=None); "
        "import offramp_export.backbones.sources as s; s.load_backbone('timm:resnet18.a1_in1k')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
