"""Round convolution weights to 7 bits so that the errors cancel on real inputs.

Each filter is rounded one weight at a time, and the weights still to come make up for the error
so far, as far as their inputs correlate (GPTQ; Frantar et al., 2022). The bias takes the mean
error. The results lie on the quantiser's own grid, so it keeps them as they are.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import linalg

from offramp_export.precision.convolutions import (
    Convolution,
    read_convolutions,
    watch,
    with_convolutions,
)

Floats = NDArray[np.float32]

LEVELS = 64  # ONNX Runtime's reduce_range maps a filter's largest magnitude to this
_PATCHES = 4096  # sampled for each convolution
_DAMPING = 0.03  # of the mean variance; deep layers have fewer patches than weights
_VALUES_IN_MEMORY = 2**27
_BLOCK = 64


def round_weights(model: ir.Model, inputs: Sequence[NDArray[Any]]) -> ir.Model:
    convolutions = read_convolutions(model)
    generator, each = np.random.default_rng(0), math.ceil(_PATCHES / len(inputs))
    for chunk in _chunks(convolutions):
        samples: list[list[Floats]] = [[] for _ in chunk]
        for values in watch(model, [conv.source for conv in chunk], inputs):
            for conv, patches in zip(chunk, samples, strict=True):
                patches.append(_sample_patches(conv, values[conv.source][0], each, generator))
        for conv, patches in zip(chunk, samples, strict=True):
            filters = conv.weight.reshape(*conv.weight.shape[:2], -1)
            filters, shift = round_filters(filters, np.concatenate(patches, axis=2))
            conv.weight, conv.bias = filters.reshape(conv.weight.shape), conv.bias + shift
    return with_convolutions(model, convolutions)


def _chunks(convolutions: Sequence[Convolution]) -> Iterator[list[Convolution]]:
    """Runs of convolutions whose patches fit in memory together."""
    widths = np.cumsum([conv.weight[:, 0].size for conv in convolutions])
    numbers = widths * _PATCHES // _VALUES_IN_MEMORY
    for number in np.unique(numbers):
        yield [conv for conv, own in zip(convolutions, numbers, strict=True) if own == number]


def _sample_patches(
    conv: Convolution, source: Floats, count: int, generator: np.random.Generator
) -> Floats:
    """What a filter sees at random places: groups × its weights × places."""
    rows, columns = conv.attributes.get("dilations", (1, 1))
    height, width = conv.weight.shape[3:]
    span = ((height - 1) * rows + 1, (width - 1) * columns + 1)
    is_same = conv.attributes.get("auto_pad", "").startswith("SAME")
    half = [span[0] // 2, span[1] // 2] if is_same else [0, 0]
    top, left, bottom, right = conv.attributes.get("pads", half * 2)
    padded = np.pad(source, [(0, 0), (top, bottom), (left, right)])
    windows = sliding_window_view(padded, span, axis=(1, 2))[..., ::rows, ::columns]
    places = generator.permutation(math.prod(windows.shape[1:3]))[:count]
    y, x = np.unravel_index(places, windows.shape[1:3])
    patches = windows[:, y, x]
    return np.moveaxis(patches, 1, -1).reshape(len(conv.weight), -1, len(places))


def step_of(filters: Floats) -> Floats:
    """Between the levels of each filter, whose weights lie along the last axis."""
    return np.asarray(np.abs(filters).max(axis=-1, keepdims=True).clip(1e-30) / LEVELS)


def round_filters(filters: Floats, patches: Floats) -> tuple[Floats, Floats]:
    """Groups × filters × weights, given groups × weights × places; and what the biases gain."""
    step = step_of(filters)
    mean = patches.mean(axis=2, keepdims=True)
    feedback = _feedback(patches - mean)

    exact = np.ascontiguousarray((filters / step).swapaxes(1, 2))  # groups × weights × filters
    sets_step = np.abs(exact) > LEVELS - 1e-3
    errors = np.zeros_like(exact)
    for start in range(0, exact.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for i in range(start, start + wanted.shape[1]):
            owed = (feedback[:, i : i + 1, start:i] @ errors[:, start:i])[:, 0]
            value = np.where(sets_step[:, i], exact[:, i], wanted[:, i - start] + owed)
            errors[:, i] = exact[:, i] - value.round().clip(-LEVELS, LEVELS)

    change = errors.swapaxes(1, 2) * step
    return filters - change, (change @ mean)[:, :, 0]


def _feedback(centred: Floats) -> Floats:
    """Entry (i, j) says how much of weight j's error the later weight i should take up.

    It is the unit lower triangle L of covariance = Lᵀ D L.
    """
    backwards = np.ascontiguousarray(centred[:, ::-1])
    is_single = len(centred) == 1  # then it may be large, and NumPy's stacked routines are slow
    if is_single:
        covariance = linalg.blas.ssyrk(1, backwards[0].T, trans=1, lower=True)[np.newaxis]
    else:
        covariance = backwards @ backwards.mT
    diagonal = np.einsum("gii->gi", covariance)
    diagonal += _DAMPING * diagonal.mean(axis=1, keepdims=True) + 1e-20
    if is_single:
        lower = linalg.cholesky(covariance[0], lower=True, overwrite_a=True)[np.newaxis]
    else:
        lower = np.linalg.cholesky(covariance)
    factor = lower.mT[:, ::-1, ::-1]
    return np.ascontiguousarray(factor / np.einsum("gii->gi", factor)[:, :, np.newaxis])
