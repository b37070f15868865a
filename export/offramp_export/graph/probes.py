"""Learn a graph's shapes by running it, which works where shape inference gives up."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp.devices.choosing import choose_device
from offramp.devices.sessions import Session, open_session
from offramp.errors import BackboneError
from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import ImageInput, Size
from offramp_export.graph.walking import serialised

Shape = tuple[int, ...]
Readings = tuple[dict[str, Shape], dict[str, NDArray[Any]]]


class Probe:
    """Reads the shapes of some tensors and the values of others."""

    def __init__(
        self,
        model: ir.Model,
        image: ImageInput,
        shapes: Sequence[str] = (),
        values: Sequence[str] = (),
    ) -> None:
        graph = Builder(model)
        outputs = [*(graph.op("Shape", graph[x]) for x in shapes), *(graph[x] for x in values)]
        self._graph = serialised(graph.model(graph.source_inputs, outputs))
        self._image, self._shapes, self._values = image, shapes, values

    @cached_property
    def _session(self) -> Session:
        """Opened by the first run, since opening already finds some shapes that do not fit."""
        return open_session(self._graph, choose_device("cpu"))

    def run(self, batch: int, size: Size) -> Readings:
        """Run on noise whose first images are the same whatever the batch size."""
        shape = [int(dim) for dim in self._image.shape(batch, *size)]
        return self.on(np.random.default_rng(0).uniform(0, 2, shape).astype(self._image.dtype))

    def on(self, images: NDArray[Any]) -> Readings:
        size = images.shape[1:3] if self._image.channels_last else images.shape[2:]
        try:
            results = self._session.run(None, {self._image.name: images})
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise BackboneError(
                f"The backbone does not run on {size[0]} × {size[1]} images: {error}"
            ) from error
        shapes = {name: tuple(results[i].tolist()) for i, name in enumerate(self._shapes)}
        return shapes, dict(zip(self._values, results[len(shapes) :], strict=True))
