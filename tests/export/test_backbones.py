import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import blocks
import graph_checks as checks
import tiny
from blocks import Net, from_onnx
from offramp.errors import BackboneError, DataError, UsageError
from offramp_export.backbones.classifier import class_names, classifier_cut
from offramp_export.backbones.sources import load_backbone
from offramp_export.lanes.slicing import Slice

BLOCK_ENDS = ["stem", "block1", "down", "block2", "block3"]


def rename(graph, names):
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for tensors in (each for node in graph.node for each in (node.input, node.output)):
        tensors[:] = [names.get(name, name) for name in tensors]


def block_ends(backbone):
    return [cut.name for cut in backbone.cuts if cut.ends_block]


def assert_is_the_tiny_resnet(backbone, tolerance=1e-5):
    images = checks.pixels(backbone)
    plain = blocks.resnet(size=backbone.size)
    cuts = [backbone.cut(name) for name in BLOCK_ENDS]
    got = checks.chained(checks.stages(checks.network(backbone), cuts), images)[-1]
    assert checks.error(got, checks.averages(plain, plain.cuts[-1:], images)[0]) < tolerance
    assert backbone.cut("last").name == "block3"


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("batch", ["n", None, -1, 1, 4])
@pytest.mark.parametrize("extent", [(24, 40), ("h", "w")])
def test_every_form_of_input(channels_last, batch, extent):
    net = Net((batch, *extent, 3) if channels_last else (batch, 3, *extent))
    x = net.op("Transpose", "input", perm=blocks.TO_FIRST) if channels_last else "input"
    backbone = net.backbone(tiny.resnet(net, x), None if extent[0] == 24 else (24, 40))
    assert (backbone.size, backbone.batchable) == ((24, 40), True)
    assert backbone.image.channels_last == channels_last
    assert backbone.geometry((12, 20)).shapes["block3"] == (32, 3, 5)
    assert_is_the_tiny_resnet(backbone)


def test_channels_are_read_from_the_first_convolution_if_no_axis_is_fixed():
    net = Net(("n", "c", "h", "w"))
    assert_is_the_tiny_resnet(net.backbone(tiny.resnet(net), (32, 32)))


def test_a_free_size_is_asked_for():
    with pytest.raises(UsageError, match="--input-size"):
        blocks.resnet(("n", 3, "h", "w"))


@pytest.mark.parametrize("shape", [("n", 4, 32, 32), (3, 32, 32), None])
def test_an_input_that_is_no_image_is_refused(shape):
    net = Net(shape)
    with pytest.raises(BackboneError, match="1 or 3 channels"):
        net.backbone(tiny.resnet(net))


def test_a_second_input_is_named():
    net = Net()
    model = net.model(tiny.resnet(net))
    model.graph.input.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, [1]))
    with pytest.raises(BackboneError, match="input, mask"):
        from_onnx(model, "tiny")


def test_the_deepest_output_counts():
    net = Net()
    last = tiny.resnet(net)
    model = net.model("stem")
    model.graph.output.append(helper.make_tensor_value_info(last, TensorProto.FLOAT, None))
    assert_is_the_tiny_resnet(from_onnx(model, "tiny"))


@pytest.fixture
def with_external_data(tmp_path):
    net, path = Net(), tmp_path / "café" / "net.onnx"
    path.parent.mkdir()
    onnx.save(net.model(tiny.resnet(net)), path, save_as_external_data=True, location="net.data")
    return path


def test_external_data_is_found_from_another_directory(with_external_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_is_the_tiny_resnet(load_backbone("café/net.onnx"))


def test_missing_external_data_is_named(with_external_data):
    with_external_data.with_name("net.data").unlink()
    with pytest.raises(BackboneError, match=r"net\.data"):
        load_backbone(with_external_data)


def test_external_data_that_is_cut_short_is_refused(with_external_data):
    data = with_external_data.with_name("net.data")
    data.write_bytes(data.read_bytes()[:-100])
    with pytest.raises(BackboneError, match="not a whole ONNX model"):
        load_backbone(with_external_data)


def test_a_link_loads_as_in_a_download_cache(tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    net = Net()
    (snapshot / "net.onnx").symlink_to(net.save(tiny.resnet(net), tmp_path / "blob.onnx"))
    assert_is_the_tiny_resnet(load_backbone(snapshot / "net.onnx"))


@pytest.mark.parametrize("content", [b"", b"version 1\noid sha256:0\n"])
def test_a_file_that_is_not_onnx_is_refused(tmp_path, content):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(BackboneError, match=r"net\.onnx"):
        load_backbone(tmp_path / "net.onnx")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(BackboneError, match="There is no file"):
        load_backbone(tmp_path / "net.onnx")


def test_pytorch_weights_are_pointed_to_onnx(tmp_path):
    (tmp_path / "net.pth").write_bytes(b"PK")
    with pytest.raises(BackboneError, match=r"torch\.onnx\.export"):
        load_backbone(tmp_path / "net.pth")


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 17, 19, 21, 23])
def test_opsets_become_18(opset):
    net = Net()
    model = net.model(net.dense(tiny.resnet(net), 32, 5), opset=opset)
    if opset < 9:  # weights had to be inputs as well
        model.ir_version = 3
        model.graph.input.extend(
            helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in net.weights
        )
    backbone = from_onnx(model, "tiny")
    assert backbone.model.opset_imports[""] == 18
    assert_is_the_tiny_resnet(backbone)


@pytest.mark.parametrize("opset", [20, 22, 23])
def test_newer_operators_are_converted_down(opset, caplog):
    net = Net()
    x = net.op("MaxPool", net.op("Gelu", net.conv("input", 3, 8)), kernel_shape=[2, 2])
    x = net.op("Resize", net.op("Identity", x), "", net.constant([1, 1, 0.5, 0.5]))
    x = net.op("AveragePool", net.down(x, 8, 8), kernel_shape=[2, 2], dilations=[1, 1])
    x = net.op("Cast", net.op("Gelu", x, approximate="tanh"), to=1, saturate=1)
    model = net.model(net.op("Flatten", net.op("ReduceMax", x, net.integers(2, 3))), opset=opset)
    backbone = from_onnx(model, "tiny")
    assert (backbone.model.opset_imports[""], caplog.messages) == (18, [])
    assert not {"Sqrt", "Sum", "CastLike"} & {node.op_type for node in backbone.model.graph}
    image = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype("f")
    assert checks.error(checks.run(backbone.model, image), checks.run(model, image)) < 1e-4


def test_what_cannot_be_converted_down_is_named(caplog):
    net = Net()
    x = net.op("AveragePool", net.down("input", 3, 8), kernel_shape=[2, 2], dilations=[2, 2])
    backbone = net.backbone(net.down(x, 8, 8), opset=21)
    assert backbone.model.opset_imports[""] == 21
    assert "opset 18 cannot express its AveragePool." in caplog.text


def test_a_needlessly_new_ir_version_is_lowered():
    net = Net()
    model = net.model(tiny.resnet(net))
    model.ir_version = 99
    assert from_onnx(model, "tiny").model.ir_version == 8


def test_too_new_an_opset_is_refused_with_the_remedy():
    net = Net()
    with pytest.raises(BackboneError, match=r"opset 99.*\n.*opset 18"):
        net.backbone(tiny.resnet(net), opset=99)


def test_an_unknown_operator_is_named():
    net = Net()
    with pytest.raises(BackboneError, match="Erfc"):
        net.backbone(net.op("Erfc", tiny.resnet(net)))


@pytest.mark.parametrize("head", ["Flatten", "Reshape", "ReduceMean", "AveragePool", "MaxPool"])
def test_an_attached_classifier_holds_no_cuts(head):
    net = Net((1, 3, 32, 32))
    x = tiny.resnet(net)
    if head == "ReduceMean":
        x = net.op(head, x, net.integers(2, 3), keepdims=0)
    elif head.endswith("Pool"):
        x = net.op("Flatten", net.conv(net.op(head, x, kernel_shape=[8, 8]), 32, 32, 1))
    else:
        x = net.op(head, x) if head == "Flatten" else net.reshape(x, 1, -1)
    x = net.linear(x, 2048 if head in ("Flatten", "Reshape") else 32, 5)
    backbone = net.backbone(net.op("Softmax", x))
    assert (block_ends(backbone), backbone.batchable) == (BLOCK_ENDS, True)
    assert backbone.geometry((16, 16)).shapes["block3"] == (32, 4, 4)
    assert_is_the_tiny_resnet(backbone)


@pytest.mark.parametrize("traced", [1, 2, 4])
@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_batch_size_baked_into_a_reshape_is_freed(traced, allowzero):
    net = Net((traced, 3, 32, 32))
    x = net.down("input", 3, 8, "stem")
    pooled = net.reshape(net.op("GlobalAveragePool", x), traced, 8, allowzero=allowzero)
    gate = net.reshape(net.linear(pooled, 8, 8), traced, 8, 1, 1, allowzero=allowzero)
    x = net.op("Mul", x, gate, name="gated")
    original = net.model(x)
    backbone = net.backbone(x)
    assert backbone.batchable
    checks.assert_chain_equals_whole(checks.network(backbone))
    inputs = checks.normalised(backbone, checks.pixels(backbone, 5))
    expected = checks.run(original, inputs[:traced])[0]
    assert checks.error(checks.run(backbone.model, inputs)[0][:traced], expected) < 1e-5


def test_a_strided_view_of_one_image_is_freed():
    net = Net((1, 3, 32, 32))
    flat = net.reshape(net.op("GlobalAveragePool", tiny.resnet(net)), -1)
    indices = net.constant(np.arange(32).reshape(1, 32, 1, 1), np.int64)
    backbone = net.backbone(net.op("Gather", flat, indices))
    assert backbone.batchable
    assert_is_the_tiny_resnet(backbone)


def test_tensors_may_have_the_names_of_a_stages_own():
    net = Net()
    model = net.model(tiny.resnet(net))
    rename(model.graph, {"input": "image", "stem": "activation", "down": "next_activation"})
    backbone = from_onnx(model, "tiny")
    assert block_ends(backbone)[:3] == ["activation", "block1", "next_activation"]
    assert backbone.cut("activation").position == 1
    checks.assert_chain_equals_whole(checks.network(backbone))


def mixing_its_batch(batch):
    net = Net((batch, 3, 32, 32))
    x = net.down("input", 3, 8, "stem")
    centred = net.op("Sub", x, net.op("ReduceMax", x, net.integers(0, 2, 3)))
    return net.backbone(net.down(centred, 8, 8))


def test_a_graph_that_mixes_its_images_runs_one_at_a_time():
    backbone = mixing_its_batch(1)
    assert not backbone.batchable
    fp32 = checks.network(backbone)
    assert Slice(fp32, backbone.size).inputs[0].shape[0] == 1
    checks.assert_chain_equals_whole(fp32)


def test_a_graph_that_only_takes_a_larger_batch_is_refused():
    with pytest.raises(BackboneError, match="batches of 4"):
        mixing_its_batch(4)


def test_the_digest_follows_the_numbers_and_not_the_names():
    net, reseeded = Net(), Net(seed=1)
    model = net.model(tiny.resnet(net))
    rename(model.graph, {"input": "pixels", "stem": "first", "weight_0": "filters"})
    same = from_onnx(model, "tiny")
    assert same.digest == blocks.resnet().digest
    assert reseeded.backbone(tiny.resnet(reseeded)).digest != same.digest


def classifier(classes, *endings, shape=("batch", 3, 32, 32)):
    net = Net(shape)
    x = net.op("Mul", net.dense(tiny.resnet(net), 32, classes), net.constant(0.05), name="scaled")
    for ending in endings:
        x = net.op(ending, x)
    return net.backbone(x)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("classes", "endings", "gives"),
    [
        (4, [], "logits"),
        (4, ["LogSoftmax"], "logits"),
        (4, ["Softmax"], "probabilities"),
        (1, [], "logits"),
        (1, ["Sigmoid"], "probabilities"),
        (1, ["Sigmoid", "Squeeze"], "probabilities"),
    ],
)
def test_a_kept_head_gives_the_classifiers_probabilities(classes, endings, gives):
    backbone = classifier(classes, *endings)
    (cut, found), images = classifier_cut(backbone), checks.pixels(backbone)
    assert (found, cut.shape) == (gives, (classes,))
    fp32 = checks.network(backbone)
    (activation, _) = checks.run(checks.stages(fp32, [backbone.cut("down")])[0], images)
    graph = Slice(fp32, backbone.size, backbone.cut("down"))
    model = graph.giving([graph.features(cut, gives)])
    (logits,) = checks.run(classifier(classes).model, checks.normalised(backbone, images))
    if classes == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    assert checks.error(softmax(checks.run(model, activation)[0]), softmax(logits)) < 1e-5


def test_a_network_without_class_scores_has_no_head_to_keep():
    with pytest.raises(BackboneError, match="--keep-head"):
        classifier_cut(blocks.resnet())


def test_class_names(tmp_path):
    backbone, path = classifier(3), tmp_path / "classes.txt"
    cut = classifier_cut(backbone)[0]
    assert class_names(backbone, cut, None) is None
    path.write_bytes("\ufeffcrane\r\n cafe\u0301 \r\ncrane\r\n\r\n".encode())
    assert class_names(backbone, cut, path) == ("crane (0)", "café", "crane (2)")
    path.write_text("one\ntwo\n")
    with pytest.raises(DataError, match=r"2 names.*3 classes"):
        class_names(backbone, cut, path)
