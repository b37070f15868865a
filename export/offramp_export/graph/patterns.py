"""Recognise a small expression of nodes."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from offramp_export.graph.walking import array, producer

type Pattern = str | float | tuple[Pattern, ...]
"""A name, which stands for one value throughout; a number; or an operator and its first inputs."""

Found = dict[str, ir.Value]

_COMMUTING = ("Add", "Max", "Mul")


def match(pattern: Pattern, value: ir.Value) -> Found | None:
    """The value of each name, if the pattern computes `value`."""
    return next(_matches([pattern], [value], {}), None)


def _matches(
    patterns: Sequence[Pattern], values: Sequence[ir.Value | None], found: Found
) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    if not values or values[0] is None:
        return
    pattern, value = patterns[0], values[0]
    for more in _matches_one(pattern, value, found):
        yield from _matches(patterns[1:], values[1:], more)


def _matches_one(pattern: Pattern, value: ir.Value, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif not isinstance(pattern, tuple):
        numbers = array(value)
        if numbers is not None and numbers.size == 1 and np.allclose(numbers, pattern, 1e-5, 0):
            yield found
    elif node := producer(value, str(pattern[0])):
        yield from _matches(pattern[1:], node.inputs, found)
        if node.op_type in _COMMUTING:
            yield from _matches(pattern[1:], node.inputs[::-1], found)
