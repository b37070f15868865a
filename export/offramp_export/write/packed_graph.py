"""The whole cascade as one ONNX graph: resizing, the stages, and the decisions between them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

import msgspec
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp.cascade import stages_to_run
from offramp.devices.executors import (
    ACTIVATION,
    EARLIER_SCORES,
    IMAGE,
    SCORES,
)
from offramp.format.metadata import StageInfo
from offramp.predictions import rejection_reason
from offramp_export.graph.branches import ResultType, choose
from offramp_export.graph.building import Builder, input_value, typed
from offramp_export.graph.walking import array, name_of
from offramp_export.lanes.linear import margin
from offramp_export.write.resizing import fit_image

LABEL, PROBABILITIES, EXIT = "label", "probabilities", "exit"
THRESHOLDS, PIXELS = "thresholds", "pixels"
PRODUCER = "offramp pack"
REJECTED = -1  # the label of an image that passed no threshold

_SMALLEST_SHARED = 1024  # bytes; below it, a reference is about as long as the tensor


def packed_graph(graphs: Sequence[ir.Model], stages: Sequence[StageInfo]) -> ir.Model:
    """Join stage graphs, which are used up, leaving out those that the chain never runs."""
    route, first = stages_to_run(stages), stages[0]
    thresholds = np.full(len(stages), np.inf)
    thresholds[[index for index, _, _ in route]] = [threshold for _, _, threshold in route]
    image = input_value(IMAGE, np.uint8, [1, "height", "width", 3])
    packer = _Packer(
        {index: graphs[index] for index, _, _ in route}, _rounded_down(thresholds), stages
    )
    pixels = packer.op("Identity", fit_image(packer, image, first.preprocessing), name=PIXELS)

    # The Ifs are siblings, which pass on whether the image has left: nested ones ran slower.
    head, *rest = packer.graphs
    state = packer.stage(head, pixels, ())
    for index in rest:
        run, skip = partial(packer.stage, index, pixels, state), partial(packer.skip, index, state)
        state = choose(packer, state[0], skip, run, packer.state_types(index))
    passed, exit, scores = state

    temperatures = packer.constant([1, *(stage.temperature for stage in stages)])  # by exit
    scores = packer.op("Identity", scores, name=SCORES)
    best = packer.op("ArgMax", packer.leaned(scores, exit), axis=1, keepdims=0)
    label = packer.op("Where", passed, best, packer.integers(REJECTED), name=LABEL)
    scaled = packer.op("Div", scores, packer.op("Gather", temperatures, exit))
    probabilities = packer.op("Softmax", scaled, name=PROBABILITIES)
    outputs = [
        typed(label, np.int64, [1]),
        typed(probabilities, np.float32, [1, len(first.classes)]),
        typed(packer.op("Identity", exit, name=EXIT), np.int64, [1]),
    ]
    model = packer.model([image], outputs)
    model.producer_name, model.producer_version = PRODUCER, version("offramp")
    model.metadata_props.update(_metadata(stages))
    return model


class _Packer(Builder):
    """Moves stages into one graph.

    The state between them is: whether the image has left, the number of the last stage that ran,
    its scores and, if it hands one over, its activation.
    """

    def __init__(
        self, models: dict[int, ir.Model], thresholds: NDArray[np.float32],
        stages: Sequence[StageInfo],
    ) -> None:  # fmt: skip
        super().__init__()
        leans = [stage.leans for stage in stages]
        self._leans = self.constant([leans[0], *leans]) if leans[0] else None  # by exit, from 1
        self.ir_version = max(model.ir_version for model in models.values())
        for domain, number in (x for each in models.values() for x in each.opset_imports.items()):
            self.graph.opset_imports[domain] = max(number, self.graph.opset_imports.get(domain, 0))
        self.graphs = {index: model.graph for index, model in models.items()}
        self._thresholds = self.constant(thresholds)
        self._thresholds.name = THRESHOLDS
        self._activations = {
            index: [
                (x.dtype.numpy(), len(x.shape)) for x in graph.outputs[2:] if x.dtype and x.shape
            ]
            for index, graph in self.graphs.items()
            if index + 1 in self.graphs
        }
        weights = (x for graph in self.graphs.values() for x in graph.initializers.values())
        self._uses = Counter(map(_content_of, weights))
        self._shared: dict[str, ir.Value] = {}

    def stage(self, index: int, pixels: ir.Value, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """Run a stage, and return the state after it."""
        graph = self.graphs[index]
        given = {IMAGE: pixels, **dict(zip((EARLIER_SCORES, ACTIVATION), state[2:], strict=False))}
        for value in graph.inputs:
            # An If's results have no fixed shape, and ONNX Runtime needs one to pick fast kernels.
            assert value.shape is not None
            shape = self.integers(1, *ir.Shape(value.shape[1:]).numpy())
            value.replace_all_uses_with(self.op("Reshape", given[name_of(value)], shape))
        for weight in graph.initializers.values():
            weight.replace_all_uses_with(self._weight(weight))
        for node in graph.all_nodes():
            for value in node.outputs:
                value.name = f"stage_{index + 1}/{value.name}"
            node.name = node.outputs[0].name
        (scores, confidence, *handed), nodes = graph.outputs, list(graph)
        graph.outputs.clear()
        graph.remove(nodes)
        self.graph.extend(nodes)
        threshold = self.op("Gather", self._thresholds, self.integers(index))
        exit = self.op("Identity", self.integers(index + 1))
        if self._leans:
            confidence = margin(self, self.leaned(scores, exit))
        leaves = self.op("Greater", confidence, threshold)  # Eq. 3
        return [leaves, exit, scores, *(handed if index in self._activations else ())]

    def leaned(self, scores: ir.Value, exit: ir.Value) -> ir.Value:
        if not self._leans:
            return scores
        return self.op("Add", scores, self.op("Gather", self._leans, exit))

    def skip(self, index: int, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """Pass the answer on, with a stand-in for the activation that no stage will read."""
        handed = self._activations.get(index, ())
        stand_ins = [self.constant(np.zeros([1] * rank), dtype) for dtype, rank in handed]
        return [self.op("Identity", value) for value in (*state[:3], *stand_ins)]

    def state_types(self, index: int) -> list[ResultType]:
        return [(bool, 1), (np.int64, 1), (np.float32, 2), *self._activations.get(index, ())]

    def _weight(self, weight: ir.Value) -> ir.Value:
        """Store a weight in its stage or, if several have it, once in the outer graph.

        ONNX Runtime only rearranges a weight for its fast kernels if the weight lies in the same
        branch as its node. A Reshape puts it there, being folded when the file is opened.
        """
        content, numbers = _content_of(weight), np.asarray(array(weight))
        if self._uses[content] == 1 or numbers.nbytes < _SMALLEST_SHARED:
            return self.op("Constant", value=ir.Tensor(numbers))
        if content not in self._shared:
            self._shared[content] = self.constant(numbers.ravel(), numbers.dtype)
        return self.op("Reshape", self._shared[content], self.integers(*numbers.shape))


def _content_of(weight: ir.Value) -> str:
    return f"{weight.dtype} {hashlib.sha256(np.asarray(array(weight)).tobytes()).hexdigest()}"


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
        "floors": first.floors,
        "export_id": first.export_id,
        "rejection_reason": rejection_reason(first) if first.rejects else None,
    }
    return {key: msgspec.json.encode(value).decode() for key, value in entries.items()}
