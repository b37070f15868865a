"""ResNet-50 with a softmax head, as a user would bring it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.backbones import PRESETS
from offramp.devices.executors import IMAGE
from offramp.format.metadata import Recipe
from offramp_calibrate.evidence import Floats
from offramp_export.graph.building import Builder, input_value, typed
from offramp_export.graph.walking import name_of, serialised
from offramp_export.lanes.linear import affine

Dense = tuple[Floats, Floats]


def classifier(backbone: Path, heads: Sequence[Dense], recipe: Recipe | None) -> bytes:
    """The backbone with softmax heads. Given a recipe, it takes pixels."""
    source = ir.load(backbone)
    graph = Builder(source)
    inputs = graph.source_inputs
    if recipe:
        inputs = [input_value(IMAGE, np.uint8, [1, *recipe.size, 3])]
        centred = graph.op("Sub", graph.cast(inputs[0], np.float32), graph.constant(recipe.mean))
        scaled = graph.op("Div", centred, graph.constant(recipe.std))
        graph.replace(name_of(source.graph.inputs[0]), scaled)
    last = graph[name_of(source.graph.outputs[0])]
    average = graph.op("ReduceMean", last, graph.integers(1, 2), keepdims=0)
    outputs = (graph.op("Softmax", affine(graph, average, *head)) for head in heads)
    model = graph.model(inputs, [typed(x, np.float32, ["batch", "classes"]) for x in outputs])
    model.metadata_props.update(source.metadata_props)
    return serialised(model)


def stock_head() -> Dense:
    weights = load_file(
        hf_hub_download(PRESETS["resnet50"].removeprefix("hf://"), "model.safetensors")
    )
    return weights["fc.weight"], weights["fc.bias"]
