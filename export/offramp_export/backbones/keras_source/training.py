"""Fine-tune a Keras network with a softmax head at each exit: step 1 of the paper's Fig. 1."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from offramp.errors import BackboneError
from offramp.progress import track
from offramp_calibrate.evidence import Integers
from offramp_export.backbones.imported import Imported
from offramp_export.backbones.keras_source.converting import convert_network, quiet
from offramp_export.backbones.keras_source.loading import Network, load
from offramp_export.backbones.keras_source.tracing import recording
from offramp_export.backbones.tuning import Checkpoint, Inputs, Lesson, Schedule, Tap
from offramp_export.graph.image_input import Size

log = logging.getLogger(__name__)

_BATCH = 16
_HEAD_RATE, _MOMENTUM = 0.01, 0.9
_LONGEST_GRADIENT = 5.0  # batch norms are frozen, so nothing else would catch a wild step


def tune(spec: str, size: Size, lesson: Lesson) -> Imported:
    with quiet():
        network = load(spec, size)
    if not all(isinstance(layer, keras.Layer) for layer in network.layers):
        raise BackboneError(f"{spec} is a Keras 2 model, and --fine-tune trains in Keras 3.")
    Tuner(network, lesson.taps, lesson.inputs, lesson.labels).tune(
        lesson.schedule, lesson.checkpoint
    )
    return convert_network(network)


def loss_weights(count: int) -> list[float]:
    """They fall evenly from the first exit to the last, and sum to 1."""
    return [2 * (count - index) / (count * (count + 1)) for index in range(count)]


class _Complete(BaseException):
    """Not an Exception, which Keras would report as a layer's failure."""


class _Outputs(dict[str, Any]):
    """Ends the forward pass once it has what is wanted: a classifier may take only one size."""

    def __init__(self, wanted: set[str]) -> None:
        self._wanted = wanted

    def __setitem__(self, layer: str, output: Any) -> None:
        super().__setitem__(layer, output)
        if self._wanted <= self.keys():
            raise _Complete


class Tuner:
    def __init__(
        self, network: Network, taps: Sequence[Tap], inputs: Inputs, labels: Integers
    ) -> None:
        self._network, self._taps, self._inputs, self._labels = network, taps, inputs, labels
        self._sizes = sorted({tap.size for tap in taps})
        self._class_weights = (len(labels) / len(set(labels)) / np.bincount(labels)[labels]).astype(
            "f"
        )
        for layer in network.layers:
            layer.trainable = True  # a file remembers what its owner had frozen

    def tune(self, schedule: Schedule, checkpoint: Checkpoint) -> None:
        """Change the network's weights in place, going on from `checkpoint` if there is one."""
        heads = self._frozen_heads(schedule)
        layers = [*self._network.layers, *heads]
        weights = list({id(w): w for layer in layers for w in layer.trainable_weights}.values())
        optimiser = keras.optimizers.SGD(
            schedule.learning_rate, _MOMENTUM, global_clipnorm=_LONGEST_GRADIENT
        )
        step = self._step(self._pooled, heads, weights, optimiser)
        state, done = [*weights, *optimiser.variables], 0
        if path := checkpoint.find():
            with np.load(path) as saved:
                done = int(saved["epochs"])
                for index, variable in enumerate(state):
                    variable.assign(saved[f"arr_{index}"])
            log.info("Fine-tuning resumes after epoch %d.", done)
        for epoch in range(done + 1, schedule.epochs + 1):
            loss = self._epoch(step, self._images, [schedule.seed, 1, epoch])
            log.info("Epoch %d of %d: loss %.3f.", epoch, schedule.epochs, loss)
            checkpoint.save(partial(_write_state, state, epoch))

    def _frozen_heads(self, schedule: Schedule) -> list[Any]:
        """While the network is frozen its features do not change, so one pass serves all epochs."""
        pooled, batches = (
            tf.function(self._pooled, autograph=False),
            self._batches(range(len(self._labels))),
        )
        by_batch = [pooled(self._images(rows)) for rows in batches]
        features = [np.vstack(parts) for parts in zip(*by_batch, strict=True)]
        heads = [_head(each, int(self._labels.max()) + 1) for each in features]
        weights = [weight for head in heads for weight in head.trainable_weights]
        step = self._step(list, heads, weights, keras.optimizers.SGD(_HEAD_RATE, _MOMENTUM))
        for epoch in range(schedule.frozen_epochs):
            self._epoch(
                step, lambda rows: [each[rows] for each in features], [schedule.seed, 0, epoch]
            )
        return heads

    def _pooled(self, images: Sequence[Any]) -> list[Any]:
        """Each tap's average, given a batch at each size. Batch norms keep their statistics."""
        outputs = {
            size: _Outputs({tap.layer for tap in self._taps if tap.size == size})
            for size in self._sizes
        }
        for size, batch in zip(self._sizes, images, strict=True):
            with suppress(_Complete), recording(self._network.layers, outputs[size]):
                self._network.run(batch)
        maps = [outputs[tap.size][tap.layer] for tap in self._taps]
        return [tf.reduce_mean(each, list(range(1, each.shape.rank - 1))) for each in maps]

    def _step(
        self,
        features_of: Callable[[Any], list[Any]],
        heads: list[Any],
        weights: list[Any],
        optimiser: Any,
    ) -> Any:
        optimiser.build(weights)

        def step(batch: Any, labels: Any, image_weights: Any) -> Any:
            with tf.GradientTape() as tape:
                logits = [head(x) for head, x in zip(heads, features_of(batch), strict=True)]
                losses = [tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x) for x in logits]
                loss = tf.reduce_mean(
                    tf.tensordot(loss_weights(len(heads)), losses, 1) * image_weights
                )
            # Layers past the deepest exit get no gradient.
            gradients = tape.gradient(
                loss, [each.value for each in weights], unconnected_gradients="zero"
            )
            optimiser.apply(gradients, weights)
            return loss

        return tf.function(step, autograph=False, reduce_retracing=True)

    def _epoch(self, step: Any, batch_of: Callable[[list[int]], Any], seed: list[int]) -> float:
        """The order depends on the seed alone, so a resumed run repeats an unbroken one."""
        order = np.random.default_rng(seed).permutation(len(self._labels)).tolist()
        losses = [
            float(step(batch_of(rows), self._labels[rows], self._class_weights[rows]))
            for rows in self._batches(order)
        ]
        if not math.isfinite(sum(losses)):
            raise BackboneError(
                "Fine-tuning diverged. Check --preprocess, or lower --learning-rate."
            )
        return sum(losses) / len(losses)

    def _batches(self, order: Sequence[int]) -> Iterable[list[int]]:
        batches = map(list, batched(order, _BATCH))  # a tuple would index several axes
        return track(batches, "Fine-tuning", math.ceil(len(order) / _BATCH))

    def _images(self, rows: Sequence[int]) -> list[NDArray[Any]]:
        return [np.stack(list(self._inputs(rows, size))) for size in self._sizes]


def _write_state(state: Sequence[Any], epochs: int, path: Path) -> None:
    with path.open("wb") as file:  # given a path, NumPy would add an ending to it
        np.savez(file, *(variable.numpy() for variable in state), epochs=epochs)


def _head(features: NDArray[np.float32], class_count: int) -> Any:
    """Its input is centred and scaled, so that one learning rate suits every layer's features."""
    deviation = float(np.sqrt(features.var(axis=0).mean())) or 1
    return keras.Sequential(
        [
            keras.Input(features.shape[1:]),
            keras.layers.Rescaling(1 / deviation, -features.mean(axis=0) / deviation),
            keras.layers.Dense(class_count, kernel_initializer="zeros"),
        ]
    )
