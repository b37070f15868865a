"""Prediction on many machines, with Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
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
    files' contents, paths, or arrays. `threads` should equal the actor's `num_cpus`,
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

    def __call__(self, batch: pa.Table | Mapping[str, NDArray[Any]]) -> pa.Table:
        columns = _columns_of(batch)
        if self._column not in columns:
            raise UsageError(
                f"There is no column {self._column!r}. Set `column` to one of {', '.join(columns)}."
            )
        images = _images_in(columns.pop(self._column))
        if taken := [name for name in columns if name in self._schema.names]:
            raise UsageError(
                f"Predictions would overwrite the column {taken[0]!r}. Use rename_columns first."
            )
        kept = {name: _unaltered(name, values) for name, values in columns.items()}
        predictions = self._model.predict_many(images, self._top_k)
        answers = pa.Table.from_pylist([each.as_dict() for each in predictions], self._schema)
        return pa.table(kept | _columns_of(answers))


def _columns_of(batch: pa.Table | Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    if isinstance(batch, pa.Table):
        return dict(zip(batch.column_names, batch.columns, strict=True))
    return dict(batch)


def _images_in(column: Any) -> list[Any]:
    if not isinstance(column, pa.ChunkedArray):
        return list(column)
    if isinstance(column.type, pa.FixedShapeTensorType):
        return list(column.combine_chunks().to_numpy_ndarray())
    return [image for chunk in column.chunks for image in chunk.to_numpy(zero_copy_only=False)]


def _unaltered(name: str, values: Any) -> Any:
    """On the way to NumPy, Ray drops time zones, and turns integers with nulls into floats."""
    if not isinstance(values, np.ndarray):
        return values
    if values.dtype.kind == "f" and np.isnan(values).any():
        known = values[~np.isnan(values)]
        is_doubtful = bool((known == known.round()).all())
    else:
        is_doubtful = values.dtype.kind == "M"
    if is_doubtful:
        raise UsageError(
            f"Ray may have altered the column {name!r} to make NumPy batches. "
            'Give map_batches batch_format="pyarrow", which keeps every column as it is.'
        )
    return values if values.ndim == 1 else values.tolist()
