"""Turn what converters spell out in many small operators back into those that have fast kernels.

TensorFlow writes a layer norm as 17 passes over its tensor, and a hard swish as four.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from offramp_export.graph.editing import constant, insert, prune, rewrite
from offramp_export.graph.patterns import Found, Pattern, match
from offramp_export.graph.walking import array

Fusion = Callable[[ir.Graph, ir.Node, Found], ir.Value | None]
"""Gives an equal of the node's output, or None to leave the node as it is."""


def fuse(graph: ir.Graph) -> None:
    for node in list(graph):
        for pattern, fusion in _FUSIONS:
            found = match(pattern, node.outputs[0])
            if found is not None and (fused := fusion(graph, node, found)):
                rewrite(node, fused)
                break
    prune(graph)


def _hard_sigmoid(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value:
    return insert(node, "HardSigmoid", [found["x"]], alpha=1 / 6, beta=0.5)


def _hard_sigmoid_without_shift(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value:
    """Its shift by 3 has gone into a convolution's bias."""
    return insert(node, "HardSigmoid", [found["x"]], alpha=1 / 6, beta=0.0)


def _gelu(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value:
    """In the form that ONNX Runtime runs as one kernel; opset 18 has no operator for it."""
    root, one, half = (constant(graph, each, np.float32) for each in (math.sqrt(2), 1, 0.5))
    erf = insert(node, "Erf", [insert(node, "Div", [found["x"], root])])
    doubled = insert(node, "Mul", [found["x"], insert(node, "Add", [erf, one])])
    return insert(node, "Mul", [doubled, half])


def _layer_norm(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value | None:
    gain, bias, epsilon = (array(found[name]) for name in ("gain", "bias", "epsilon"))
    if gain is None or bias is None or epsilon is None or gain.shape[-1:] != (gain.size,):
        return None
    if bias.shape[-1:] != (gain.size,) or bias.size != gain.size:
        return None
    vectors = (constant(graph, each.ravel()) for each in (gain, bias))
    return insert(node, "LayerNormalization", [found["x"], *vectors], epsilon=epsilon.item())


def _dense_on_tokens(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value | None:
    """TensorFlow flattens a dense layer's input, and restores it by the shape that it had."""
    weights, kept, summed = (array(found[name]) for name in ("weights", "kept", "summed"))
    if weights is None or kept is None or summed is None or weights.ndim != 2:
        return None
    if [*kept, *summed] != list(range(len(kept) + 1)):
        return None
    return insert(node, "MatMul", [found["x"], found["weights"]])


def _bias_before_heads(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value | None:
    """A bias that is added before the split into attention heads joins the product's kernel."""
    weights, bias, shape = (array(found[name]) for name in ("weights", "bias", "shape"))
    if weights is None or bias is None or shape is None or bias.size != weights.shape[-1]:
        return None
    if tuple(shape[-bias.ndim :]) != bias.shape:
        return None
    product = insert(node, "MatMul", [found["x"], found["weights"]])
    biased = insert(node, "Add", [product, constant(graph, bias.ravel())])
    return insert(node, "Reshape", [biased, found["shape"]])


def _einsum(graph: ir.Graph, node: ir.Node, found: Found) -> ir.Value | None:
    """Attention's two products, each of which sums over one axis and keeps one of each side."""
    operands, _, result = str(node.attributes.get_string("equation")).partition("->")
    left, _, right = operands.partition(",")
    if not (left + right + result).isalpha():
        return None
    both = [axis for axis in left if axis in right and axis in result]
    summed = [axis for axis in left if axis not in result]
    rows, columns = ([x for x in result if x not in other] for other in (right, left))
    layouts = [*both, *rows, *summed], [*both, *summed, *columns], [*both, *rows, *columns]
    if [len(summed), len(rows), len(columns)] != [1, 1, 1] or any(
        sorted(own) != sorted(wanted)
        for own, wanted in zip((left, right, result), layouts, strict=True)
    ):
        return None

    def arranged(value: ir.Value, have: str | list[str], want: str | list[str]) -> ir.Value:
        return insert(node, "Transpose", [value], perm=[have.index(axis) for axis in want])

    factors = arranged(found["left"], left, layouts[0]), arranged(found["right"], right, layouts[1])
    return arranged(insert(node, "MatMul", factors), layouts[2], result)


def _mean(pattern: Pattern) -> Pattern:
    return ("ReduceMean", pattern, -1)


_CENTRED = ("Sub", "x", _mean("x"))
_VARIANCE = ("Sub", _mean(("Mul", _CENTRED, _CENTRED)), ("Mul", _mean(_CENTRED), _mean(_CENTRED)))
_FACTOR = ("Mul", ("Reciprocal", ("Sqrt", ("Add", ("Max", _VARIANCE, 0), "epsilon"))), "gain")
_ERFC = ("Sub", 1, ("Erf", ("Mul", ("Neg", "x"), math.sqrt(0.5))))
_KEPT, _SUMMED = (("Gather", ("Cast", ("Shape", "x")), axes) for axes in ("kept", "summed"))
_FLAT: Pattern = (
    "Cast",
    ("Concat", *(("Unsqueeze", ("ReduceProd", each)) for each in (_KEPT, _SUMMED))),
)
_RESTORED = ("Cast", ("Concat", _KEPT, "width"))

_FUSIONS: list[tuple[Pattern, Fusion]] = [
    (("Mul", ("Clip", ("Add", "x", 3), 0, 6), 1 / 6), _hard_sigmoid),
    (("Mul", ("Clip", "x", 0, 6), 1 / 6), _hard_sigmoid_without_shift),
    (("Mul", ("Mul", 0.5, "x"), _ERFC), _gelu),
    (
        ("Add", ("Mul", "x", _FACTOR), ("Add", ("Mul", ("Neg", _mean("x")), _FACTOR), "bias")),
        _layer_norm,
    ),
    (("Add", ("Mul", _CENTRED, _FACTOR), "bias"), _layer_norm),  # from Keras 3.16
    (("Reshape", ("MatMul", ("Reshape", "x", _FLAT), "weights"), _RESTORED), _dense_on_tokens),
    (("Add", ("Reshape", ("MatMul", "x", "weights"), "shape"), "bias"), _bias_before_heads),
    (("Einsum", "left", "right"), _einsum),
]
