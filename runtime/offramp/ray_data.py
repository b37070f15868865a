"""Prediction on many machines, with Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from offramp.errors import UsageError
from offramp.extras import needs_extra
from offramp.model import load

with needs_extra("ray"):
    import pyarrow as pa

# Declared, since types inferred from a batch with no errors, or only errors, would differ.
_FIELDS = [
    ("label", pa.string()),
    ("probability", pa.float64()),
    ("exit", pa.int32()),
    ("error", pa.string()),
    ("reason", pa.string()),
]
_TOP_K = ("top_k", pa.list_(pa.struct(_FIELDS[:2])))


class Predictor:
    """Replaces a column of images with their predictions, row for row.

    Give `map_batches` the class itself, so that each actor opens the model once. `column` holds
    files' contents, paths, or uint8 RGB arrays. `threads` should equal the actor's `num_cpus`,
    which Ray reserves but does not enforce. The other arguments are those of `offramp.load`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        column: str = "bytes",
        top_k: int = 0,
        device: str = "auto",
        threads: int = 1,
        batch_size: int | None = None,
    ) -> None:
        self._model = load(model, device, threads, batch_size)
        self._column, self._top_k = column, top_k
        self._schema = pa.schema([*_FIELDS, _TOP_K] if top_k > 0 else _FIELDS)

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> pa.Table:
        if self._column not in batch:
            raise UsageError(
                f"There is no column {self._column!r}. Set `column` to one of {', '.join(batch)}."
            )
        kept = {
            name: values if values.ndim == 1 else values.tolist()
            for name, values in batch.items()
            if name != self._column
        }
        if taken := [name for name in kept if name in self._schema.names]:
            raise UsageError(
                f"Predictions would overwrite the column {taken[0]!r}. Use rename_columns first."
            )
        predictions = self._model.predict_many(batch[self._column], self._top_k)
        answers = pa.Table.from_pylist([each.as_dict() for each in predictions], self._schema)
        return pa.table(kept | dict(zip(answers.column_names, answers.columns, strict=True)))
