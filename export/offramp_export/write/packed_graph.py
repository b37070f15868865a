"""The whole cascade as one ONNX graph: resizing, the stages, and the decisions between them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

import msgspec
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import compose, helper, numpy_helper

from offramp.cascade import stages_to_run
from offramp.devices.executors import (
    ACTIVATION,
    CONFIDENCE,
    EARLIER_SCORES,
    IMAGE,
    NEXT_ACTIVATION,
    SCORES,
)
from offramp.format.metadata import StageInfo
from offramp.predictions import rejection_reason
from offramp_export.graph.branches import ResultType, choose
from offramp_export.graph.building import Builder, tensor_type
from offramp_export.write.resizing import fit_image

LABEL, PROBABILITIES, EXIT = "label", "probabilities", "exit"
THRESHOLDS, PIXELS = "thresholds", "pixels"
PRODUCER = "offramp pack"
REJECTED = -1  # the label of an image that passed no threshold

_SMALLEST_SHARED = 1024  # bytes; below it, a reference is about as long as the tensor


def packed_graph(graphs: Sequence[onnx.ModelProto], stages: Sequence[StageInfo]) -> onnx.ModelProto:
    """Join stage graphs, whose weights are loaded, leaving out those that the chain never runs."""
    route = stages_to_run(stages)
    packer = _Packer({index: graphs[index] for index, _, _ in route})
    first = stages[0]
    packer.op("Identity", fit_image(packer, IMAGE, first.preprocessing), name=PIXELS)
    thresholds = np.full(len(stages), np.inf)
    thresholds[list(packer.graphs)] = [threshold for _, _, threshold in route]
    packer.keep(numpy_helper.from_array(_rounded_down(thresholds), THRESHOLDS))

    # The Ifs are siblings, which pass on whether the image has left: nested ones ran slower.
    head, *rest = packer.graphs
    state = packer.stage(head, ())
    for index in rest:
        run, skip = partial(packer.stage, index, state), partial(packer.skip, index, state)
        state = choose(packer, state[0], skip, run, packer.state_types(index))
    passed, exit, scores = state

    temperatures = packer.constant([1, *(stage.temperature for stage in stages)])  # by exit
    packer.op("Identity", exit, name=EXIT)
    packer.op("Identity", scores, name=SCORES)
    best = packer.op("ArgMax", SCORES, axis=1, keepdims=0)
    packer.op("Where", passed, best, packer.integers(REJECTED), name=LABEL)
    scaled = packer.op("Div", SCORES, packer.op("Gather", temperatures, exit))
    packer.op("Softmax", scaled, name=PROBABILITIES)
    model = packer.model(
        [tensor_type(IMAGE, np.uint8, [1, "height", "width", 3])],
        [
            tensor_type(LABEL, np.int64, [1]),
            tensor_type(PROBABILITIES, np.float32, [1, len(first.classes)]),
            tensor_type(EXIT, np.int64, [1]),
        ],
    )
    model.producer_name, model.producer_version = PRODUCER, version("offramp")
    del model.opset_import[:]  # `Builder.model` does not look for domains inside branches
    model.opset_import.extend(packer.source.opset_import)
    helper.set_model_props(model, _metadata(stages))
    return model


class _Packer(Builder):
    """Copies stages into one graph.

    The state between them is: whether the image has left, the number of the last stage that ran,
    its scores and, if it hands one over, its activation.
    """

    def __init__(self, graphs: dict[int, onnx.ModelProto]) -> None:
        opsets = {
            each.domain: each.version for graph in graphs.values() for each in graph.opset_import
        }
        super().__init__(
            onnx.ModelProto(
                ir_version=max(graph.ir_version for graph in graphs.values()),
                opset_import=[helper.make_opsetid(*entry) for entry in opsets.items()],
            )
        )
        self.graphs = {index: model.graph for index, model in graphs.items()}
        self._uses = Counter(
            _content_name(weight) for graph in self.graphs.values() for weight in graph.initializer
        )
        self._shared: set[str] = set()

    def keep(self, tensor: onnx.TensorProto) -> None:
        self.source.graph.initializer.append(tensor)

    def stage(self, index: int, state: Sequence[str]) -> Sequence[str]:
        """Run a stage, and return the state after it."""
        prefix = f"stage_{index + 1}/"
        graph = compose.add_prefix_graph(self.graphs[index], prefix)
        given = {IMAGE: PIXELS, **dict(zip((EARLIER_SCORES, ACTIVATION), state[2:], strict=False))}
        for value in graph.input:
            # An If's results have no fixed shape, and ONNX Runtime needs one to pick fast kernels.
            shape = self.integers(1, *_shape_of(value)[1:])
            self.op("Reshape", given[value.name.removeprefix(prefix)], shape, name=value.name)
        for weight in graph.initializer:
            self._add_weight(weight)
        self.nodes.extend(graph.node)
        threshold = self.op("Gather", THRESHOLDS, self.integers(index))
        leaves = self.op("Greater", prefix + CONFIDENCE, threshold)  # Eq. 3
        exit = self.op("Identity", self.integers(index + 1))
        handed = [prefix + NEXT_ACTIVATION for _ in self._handed_over(index)]
        return [leaves, exit, prefix + SCORES, *handed]

    def skip(self, index: int, state: Sequence[str]) -> Sequence[str]:
        """Pass the answer on, with a stand-in for the activation that no stage will read."""
        stand_ins = [
            self.constant(np.zeros([1] * rank), to) for to, rank in self._handed_over(index)
        ]
        return [self.op("Identity", name) for name in (*state[:3], *stand_ins)]

    def state_types(self, index: int) -> list[ResultType]:
        return [(bool, 1), (np.int64, 1), (np.float32, 2), *self._handed_over(index)]

    def _handed_over(self, index: int) -> list[ResultType]:
        """The type and rank of the stage's outgoing activation, if a stage follows to take it."""
        return [
            (helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type), len(_shape_of(each)))
            for each in self.graphs[index].output
            if each.name == NEXT_ACTIVATION and index + 1 in self.graphs
        ]

    def _add_weight(self, weight: onnx.TensorProto) -> None:
        """Store a weight in its stage or, if several have it, once in the outer graph.

        ONNX Runtime only rearranges a weight for its fast kernels if the weight lies in the same
        branch as its node. A Reshape puts it there, being folded when the file is opened.
        """
        name = _content_name(weight)
        if self._uses[name] == 1 or weight.ByteSize() < _SMALLEST_SHARED:
            self.op("Constant", name=weight.name, value=weight)
            return
        if name not in self._shared:
            self._shared.add(name)
            self.keep(numpy_helper.from_array(numpy_helper.to_array(weight).ravel(), name))
        self.op("Reshape", name, self.integers(*weight.dims), name=weight.name)


def _content_name(weight: onnx.TensorProto) -> str:
    digest = hashlib.sha256(numpy_helper.to_array(weight).tobytes()).hexdigest()
    return f"shared/{weight.data_type}_{digest[:32]}"


def _shape_of(value: onnx.ValueInfoProto) -> list[int]:
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def _rounded_down(thresholds: NDArray[np.float64]) -> NDArray[np.float32]:
    """A float32 exceeds one of these exactly when it exceeds the threshold itself."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _metadata(stages: Sequence[StageInfo]) -> dict[str, str]:
    first = stages[0]
    entries = {
        "classes": first.classes,
        "exits": [stage.exit for stage in stages],
        "exit_shares": [stage.share for stage in stages],
        "preprocessing": first.preprocessing,
        "alpha": first.alpha,
        "export_id": first.export_id,
        "rejection_reason": rejection_reason(first) if first.rejects else None,
    }
    return {key: msgspec.json.encode(value).decode() for key, value in entries.items()}
