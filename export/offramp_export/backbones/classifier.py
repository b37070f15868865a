"""The user's own classifier as the last exit (--keep-head)."""

import math
import os
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from offramp.errors import BackboneError, DataError
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.probes import Probe


def classifier_cut(backbone: Backbone) -> Cut:
    """The network's output, and whether it holds logits or probabilities."""
    output = backbone.model.graph.output[0].name
    nodes = {node.output[0]: node for node in backbone.model.graph.node}
    values = Probe(backbone.model, backbone.image, values=[output]).run(1, backbone.size)[1][output]
    is_vector = values.size == max(values.shape, default=1) and values.dtype.kind == "f"
    if not is_vector or output == backbone.cuts[-1].tensor:
        raise BackboneError(
            f"--keep-head needs a network that ends in class scores, but {backbone.name} gives "
            f"{values.dtype} of shape {values.shape}. Leave the option out to train a new head."
        )
    last = nodes[output]
    while last.op_type in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze"):
        last = nodes[last.input[0]]
    sums_to_one = (
        values.size > 1 and np.min(values) >= 0 and math.isclose(values.sum(), 1, abs_tol=1e-3)
    )
    is_probability = sums_to_one or (values.size == 1 and last.op_type == "Sigmoid")
    kind = "probabilities" if is_probability else "logits"
    return Cut(
        "classifier",
        output,
        len(backbone.cuts),
        (values.size,),
        1,
        work=1,
        ends_block=True,
        gives=kind,
    )


def class_names(classifier: Cut, path: str | os.PathLike[str] | None) -> tuple[str, ...]:
    """One name a line, in the order of the outputs. One output stands for two classes."""
    count = max(2, classifier.shape[0])
    if path is None:
        return tuple(map(str, range(count)))
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    names = [
        name for line in unicodedata.normalize("NFC", text).splitlines() if (name := line.strip())
    ]
    if len(names) != count:
        raise DataError(f"{path} has {len(names)} names, but the classifier has {count} classes.")
    # ImageNet's list has "crane" twice, for the bird and the machine.
    repeats = Counter(names)
    return tuple(name if repeats[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))
