import pytest

import blocks
import graph_checks as checks
import tiny
from blocks import Net, from_onnx
from offramp.errors import BackboneError, UsageError
from offramp_export.backbones.cuts import evenly_spaced, named_after
from offramp_export.lanes import naming
from offramp_export.lanes.exits import Lane


def parse_exits(backbone, names):
    return naming.parse_exits([backbone], names, "grid")


@pytest.fixture(scope="module")
def resnet():
    return blocks.resnet()


def block_ends(backbone):
    return [cut.name for cut in backbone.cuts if cut.ends_block]


def test_cuts_know_their_shape_and_the_work_before_them(resnet):
    stem, block1 = 16 * 16 * 16 * 27, 2 * 16 * 16 * 16 * 144
    down, block = 8 * 8 * 32 * 144, 2 * 8 * 8 * 32 * 288
    total = stem + block1 + down + 2 * block
    assert block_ends(resnet) == ["stem", "block1", "down", "block2", "block3"]
    assert resnet.cut("block1").work == pytest.approx((stem + block1) / total)
    assert resnet.cut("block2").work == pytest.approx(1 - block / total)
    assert (resnet.cut("down").shape, resnet.cut("last").work) == ((32, 8, 8), 1)
    assert not resnet.cut("block1_sum").ends_block
    assert [cut.name for cut in evenly_spaced(resnet.cuts, [1, 0.3, 0.29])] == ["block1", "block3"]


@pytest.mark.parametrize("kind", blocks.KINDS)
def test_no_block_is_cut_inside(kind):
    ends = block_ends(blocks.of_kind(kind))
    # A dense block's outputs are all joined before its last convolution.
    assert [name for name in ends if not name.startswith("Concat")] == ["stem", "one", "two"]


@pytest.mark.parametrize("batch", ["batch", 1, 2])
def test_a_transformer_is_cut_between_its_blocks(batch):
    backbone = blocks.transformer(batch)
    assert backbone.batchable
    _patches, *tokens = backbone.cuts
    assert [cut.name for cut in tokens] == ["embedded", "one", "two", "normed"]
    assert {(cut.shape, cut.channel_axis) for cut in tokens} == {((17, 8), 2)}
    checks.assert_chain_equals_whole(checks.network(backbone))


def test_a_cut_within_a_layer_is_named_as_a_part_of_it():
    backbone = blocks.transformer(1)
    _patches, embedded, one, two, normed = backbone.cuts
    layers = {"embedding": embedded.tensor, "encoder": normed.tensor}
    backbone.layers, backbone.cuts = layers, named_after(layers, [embedded, one, two, normed])
    names = ["embedding", "encoder.part1", "encoder.part2", "encoder"]
    assert [cut.name for cut in backbone.cuts] == names
    assert backbone.cut("encoder.part2") == backbone.cut(two.tensor) == backbone.cuts[2]


def test_channels_are_followed_where_all_axes_are_equal():
    backbone = blocks.of_kind("there_and_back")
    assert {cut.shape for cut in backbone.cuts} == {(16, 16, 16)}
    axes = {cut.name.partition("_")[0]: cut.channel_axis for cut in backbone.cuts}
    assert axes == {"Conv": 1, "stem": 1, "LayerNormalization": 3, "Tanh": 3}


def test_a_layer_inside_a_block_gets_the_cuts_around_it(resnet):
    with pytest.raises(UsageError, match=r"inside a block.*exits: down, block2\."):
        resnet.cut("block2_inner")


def test_a_wrong_name_gets_the_nearest(resnet):
    with pytest.raises(UsageError, match=r"no layer 'blok2'.*exits: block2,"):
        resnet.cut("blok2")


def test_a_node_name_works_as_its_tensor_does():
    net = Net()
    model = net.model(tiny.resnet(net))
    model.graph.node[1].name = "/stem/Relu"
    assert from_onnx(model, "tiny").cut("/stem/Relu").tensor == "stem"


def test_a_graph_without_a_feature_map_is_refused():
    net = Net()
    with pytest.raises(BackboneError, match="no feature map"):
        net.backbone(net.linear(net.op("Flatten", "input"), 3072, 4))


def test_a_quantised_backbone_is_refused(resnet):
    model = checks.proto(checks.network(resnet, "int8").model)
    with pytest.raises(BackboneError, match="already quantised"):
        from_onnx(model, "tiny", resnet.size)


def test_a_very_deep_graph_needs_no_recursion():
    net = Net(("batch", 3, 4, 4))
    x = net.down("input", 3, 2)
    for _ in range(1200):
        x = net.op("Sin", x)
    backbone = net.backbone(x)
    assert len(backbone.cuts) == 1202
    checks.assert_chain_equals_whole(checks.network(backbone), backbone.cuts[-1:])


def test_exits_are_read_in_order_with_their_sizes():
    exits = parse_exits(blocks.resnet(("n", 3, 32, 48)), "stem@16, down@16,last")
    assert [(exit.cut.name, exit.lane.size) for exit in exits] == [
        ("stem", (16, 24)),
        ("down", (16, 24)),
        ("block3", (32, 48)),
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "at least one"),
        ("", "at least one"),
        ("down,stem", "shallow to deep"),
        ("block3,last", "each once"),
        ("stem@16,down,last@16", "right after"),
        ("stem@65", "up to 64"),
        ("stem@0", "up to 64"),
        ("stem@small", "whole number"),
    ],
)
def test_wrong_exits_are_refused(resnet, names, message):
    with pytest.raises(UsageError, match=message):
        parse_exits(resnet, names)


def test_a_block_of_one_size_stops_smaller_sizes_only_after_it():
    net = Net((1, 3, 32, 32))
    x = net.down(net.down("input", 3, 8, "stem"), 8, 8, "deeper")
    tokens = net.op("Softmax", net.reshape(x, 1, 8, 64))
    x = net.op("Add", x, net.reshape(tokens, 1, 8, 8, 8), name="mixed")
    backbone = net.backbone(net.down(x, 8, 8, "end"))
    assert [x.name for x in Lane(backbone, (16, 16)).cuts[1::2]] == [
        "stem",
        "deeper",
    ]
    assert [exit.name for exit in parse_exits(backbone, "deeper@16,last")] == [
        "deeper@16",
        "end@32",
    ]
    stages = checks.stages(checks.network(backbone), [backbone.cut("deeper")], (16, 16))
    assert checks.run(stages[0], checks.pixels(backbone))[0].shape == (3, 4, 4, 8)
    with pytest.raises(UsageError, match="cannot run at 16 px"):
        parse_exits(backbone, "mixed@16,last")
