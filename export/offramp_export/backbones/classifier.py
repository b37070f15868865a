"""The user's own classifier as the last exit (--keep-head)."""

import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from offramp.data.walking import one_spelling
from offramp.errors import BackboneError, DataError
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.probes import Probe
from offramp_export.graph.walking import name_of, producer

_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")


def classifier_cut(backbone: Backbone) -> tuple[Cut, str]:
    """The network's output, and whether it holds "logits" or "probabilities"."""
    output = name_of(backbone.model.graph.outputs[0])
    values = Probe(backbone.model, backbone.image, values=[output]).run(1, backbone.size)[1][output]
    is_vector = values.size == max(values.shape, default=1) and values.dtype.kind == "f"
    if not is_vector or output == backbone.cuts[-1].tensor:
        raise BackboneError(
            f"--keep-head needs a network that ends in class scores, but {backbone.name} gives "
            f"{values.dtype} of shape {values.shape}. Leave the option out to train a new head."
        )
    last = backbone.model.graph.outputs[0]
    while (node := last.producer()) and node.op_type in _RESHAPING and node.inputs[0]:
        last = node.inputs[0]
    sums_to_one = (
        values.size > 1 and np.min(values) >= 0 and math.isclose(values.sum(), 1, abs_tol=1e-3)
    )
    is_probability = sums_to_one or (values.size == 1 and producer(last, "Sigmoid"))
    cut = replace(
        backbone.cuts[-1],
        name="classifier",
        tensor=output,
        position=len(backbone.cuts),
        shape=(values.size,),
        channel_axis=1,
    )
    return cut, "probabilities" if is_probability else "logits"


def class_names(
    backbone: Backbone, classifier: Cut, path: str | os.PathLike[str] | None
) -> tuple[str, ...] | None:
    """From a file with one a line, or else the backbone's own. One output stands for two."""
    count, lines = max(2, classifier.shape[0]), backbone.classes or ()
    if path is not None:
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    names = [name for line in lines if (name := one_spelling(line).strip())]
    if len(names) != count:
        if path is None:
            return None
        raise DataError(f"{path} has {len(names)} names, but the classifier has {count} classes.")
    # ImageNet's list has "crane" twice, for the bird and the machine.
    repeats = Counter(names)
    return tuple(name if repeats[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))
