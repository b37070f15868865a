from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import blocks
import graph_checks as checks
from blocks import Net, from_onnx
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.slicing import Slice


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    kinds=st.lists(st.sampled_from([*blocks.KINDS, "there_and_back"]), min_size=1, max_size=4),
    size=st.tuples(st.integers(7, 18), st.integers(7, 18)),
    batch=st.sampled_from(["batch", 1]),
    channels_last=st.booleans(),
    data=st.data(),
)
def test_any_chain_of_stages_equals_the_whole(kinds, size, batch, channels_last, data):
    net = Net((batch, *size, 3) if channels_last else (batch, 3, *size))
    x = net.op("Transpose", "input", perm=blocks.TO_FIRST) if channels_last else "input"
    x = net.down(x, 3, 8)
    for number, kind in enumerate(kinds):
        x = getattr(net, kind)(x, 8, f"block{number}")
    backbone = net.backbone(x)
    chosen = data.draw(st.sets(st.sampled_from(backbone.cuts), max_size=3))
    cuts = [cut for cut in backbone.cuts if cut in chosen or cut is backbone.cuts[-1]]
    stages, images = checks.stages(checks.network(backbone), cuts), checks.pixels(backbone, 1)

    (whole,) = checks.run(net.model(x), checks.normalised(backbone, images))
    assert checks.error(checks.chained(stages, images)[-1], whole.mean(axis=(2, 3))) < 1e-4
    checks.assert_chain_equals_whole(checks.network(backbone), cuts)
    layers = Counter(node.output[0] for stage in stages for node in stage.graph.node)
    convolutions = [node.outputs[0].name for node in backbone.model.graph if node.op_type == "Conv"]
    assert sum(checks.operators(stage)["Conv"] for stage in stages) == len(convolutions)
    assert all(layers[name] for name in convolutions)


def test_a_stage_is_standard_onnx_with_only_its_own_weights():
    backbone = blocks.resnet()
    _, stage = checks.stages(checks.network(backbone), [backbone.cut("down"), backbone.cuts[-1]])
    del stage.graph.output[1:]
    onnx.checker.check_model(stage, full_check=True)
    assert (stage.ir_version, [entry.version for entry in stage.opset_import]) == (8, [18])
    filters = [tuple(each.dims) for each in stage.graph.initializer if len(each.dims) == 4]
    assert filters == [(32, 32, 3, 3)] * 4


def test_a_branch_keeps_the_weights_and_tensors_that_it_captures():
    net = Net()
    x = net.down("input", 3, 8, "stem")
    inner, gain = net.op("Tanh", net.conv(x, 8, 8)), net.constant(np.arange(8).reshape(8, 1, 1))

    def branch(op_type, *inputs):
        output = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, inputs, [op_type])], "b", [], [output])

    lit = net.op("Greater", net.op("ReduceMax", inner, keepdims=0), net.constant(0))
    branches = {"then_branch": branch("Mul", x, gain), "else_branch": branch("Neg", inner)}
    backbone = net.backbone(net.down(net.op("If", lit, name="chosen", **branches), 8, 8, "end"))
    assert [cut.name for cut in backbone.cuts if cut.ends_block] == ["stem", "chosen", "end"]
    checks.assert_chain_equals_whole(checks.network(backbone))


def test_a_stage_may_need_the_shape_of_a_tensor_before_it():
    net = Net()
    stem = net.down("input", 3, 8, "stem")
    deeper = net.down(stem, 8, 8, "deeper")
    grown = net.op("Resize", deeper, "", "", net.op("Shape", stem))
    backbone = net.backbone(net.down(grown, 8, 8))
    fp32 = checks.network(backbone)
    checks.assert_chain_equals_whole(fp32)
    images = checks.pixels(backbone)
    staged = checks.chained(checks.stages(fp32, backbone.cuts, (20, 20)), images)[-1]
    whole = checks.chained(checks.stages(fp32, backbone.cuts[-1:], (20, 20)), images)[-1]
    assert checks.error(staged, whole) < 1e-5


def test_a_cut_may_follow_an_operator_that_onnx_cannot_infer():
    net = Net()
    x = net.op("QuickGelu", net.conv("input", 3, 8), name="vendor", domain="com.microsoft")
    model = net.model(net.down(x, 8, 8))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    backbone = from_onnx(model, "tiny")
    assert backbone.cut("vendor").shape == (8, 32, 32)
    checks.assert_chain_equals_whole(checks.network(backbone))


def features(backbone, cut, pooling):
    """As the graph pools them, and the unpooled map with its channels last."""
    graph = Slice(checks.network(backbone), backbone.size)
    model = graph.giving([graph.features(cut, pooling)])
    images = checks.pixels(backbone)
    (values,) = checks.run(backbone.model, checks.normalised(backbone, images), [cut.tensor])
    (pooled,) = checks.run(model, images)
    assert pooled.shape == (3, Exit(graph.lane, cut, pooling).width)
    return pooled, np.moveaxis(values, cut.channel_axis, -1)


def signed_root(parts):
    return np.sign(np.hstack(parts)) * np.sqrt(np.abs(np.hstack(parts)))


@pytest.mark.parametrize("size", [(16, 16), (6, 10), (7, 5), (1, 4)])
@pytest.mark.parametrize(("name", "axis"), [("first", 1), ("normed", 3)])
def test_maps_are_pooled_whole_and_by_quarters(size, name, axis):
    net = Net(("batch", 3, *size))
    x = net.op("Transpose", net.conv("input", 3, 16, name="first"), perm=blocks.TO_LAST)
    backbone = net.backbone(net.norm(x, 16, "normed"))
    assert backbone.cut(name).channel_axis == axis
    average, values = features(backbone, backbone.cut(name), "global-average")
    assert checks.error(average, values.mean(axis=(1, 2))) < 1e-5

    rows, columns = ([slice((side + 1) // 2), slice(side // 2, None)] for side in size)
    parts = [values] + [values[:, row, column] for row in rows for column in columns]
    expected = signed_root([part.mean(axis=(1, 2)) for part in parts[: 5 if size[0] > 1 else 1]])
    assert checks.error(features(backbone, backbone.cut(name), "grid")[0], expected) < 1e-4


def test_tokens_are_pooled_with_the_class_token_apart():
    backbone = blocks.transformer()
    grid, tokens = features(backbone, backbone.cut("one"), "grid")
    assert checks.error(grid, signed_root([tokens.mean(axis=1), tokens[:, 0]])) < 1e-4


def test_the_maximum_shows_a_small_spot_that_the_average_hides():
    backbone = blocks.resnet()
    pooled, values = features(backbone, backbone.cut("down"), "max-average")
    assert (
        checks.error(pooled, signed_root([values.mean(axis=(1, 2)), values.max(axis=(1, 2))]))
        < 1e-4
    )
