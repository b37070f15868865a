"""Run a backbone whole and in stages, to compare the two."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.graph.building import with_outputs
from offramp_export.lanes.slicing import Slice
from offramp_export.precision.converting import to_fp16, to_int8
from offramp_export.precision.network import Network


def proto(model):
    return ir.to_proto(model) if isinstance(model, ir.Model) else model


def run(model, value, outputs=None):
    model = proto(with_outputs(ir.from_proto(proto(model)), outputs) if outputs else model)
    return _session(model).run(None, {model.graph.input[0].name: value})


def operators(model):
    return Counter(node.op_type for node in proto(model).graph.node)


def kernels(model):
    """The operators that ONNX Runtime really runs."""
    with tempfile.TemporaryDirectory() as scratch:
        path = str(Path(scratch, "optimised.onnx"))
        _session(model, path)
        return operators(onnx.load(path))


def _session(model, optimised=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = optimised
    return onnxruntime.InferenceSession(
        proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def pixels(backbone, count=3, seed=0):
    shape = (count if backbone.batchable else 1, *backbone.size, 3)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def normalised(backbone, images):
    """What the "inception" recipe makes of some images."""
    values = (images / 127.5 - 1).astype(backbone.image.dtype)
    return values if backbone.image.channels_last else values.transpose(0, 3, 1, 2)


def network(backbone, precision="fp32", inner_cuts=()):
    model = backbone.model
    if precision == "fp16":
        model = to_fp16(backbone)
    elif precision == "int8":
        inputs = [normalised(backbone, pixels(backbone, 1, seed)) for seed in range(4)]
        model = to_int8(backbone, inputs, inner_cuts)
    return Network(backbone, make_recipe(backbone, "inception"), precision, model, "")


def stages(network, cuts, size=None):
    """A graph for each cut, which gives the activation there and its average."""
    graphs = []
    for start, end in zip([None, *cuts], cuts, strict=False):
        graph = Slice(network, size or network.backbone.size, start)
        outputs = [graph.hand_over(end), graph.features(end, "global-average")]
        graphs.append(proto(graph.giving(outputs)))
    return graphs


def chained(graphs, value):
    """Each stage's features."""
    features = []
    for graph in graphs:
        value, pooled = run(graph, value)
        features.append(pooled)
    return features


def averages(backbone, cuts, images):
    """The features at some cuts, from the uncut network and NumPy."""
    maps = run(backbone.model, normalised(backbone, images), [cut.tensor for cut in cuts])
    maps = [np.moveaxis(each, cut.channel_axis, 1) for each, cut in zip(maps, cuts, strict=True)]
    return [each.reshape(*each.shape[:2], -1).mean(axis=2, dtype=np.float32) for each in maps]


def error(got, expected):
    assert np.shape(got) == np.shape(expected)
    return np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected)


def assert_chain_equals_whole(network, cuts=None, tolerance=1e-4):
    backbone = network.backbone
    cuts, images = cuts or backbone.cuts, pixels(backbone)
    got, expected = chained(stages(network, cuts), images), averages(backbone, cuts, images)
    errors = {cut.name: error(*pair) for cut, *pair in zip(cuts, got, expected, strict=True)}
    if network.precision == "int8":  # equalising may rescale the channels at earlier cuts
        errors = {"last": errors[cuts[-1].name]}
    assert max(errors.values()) < tolerance, errors
