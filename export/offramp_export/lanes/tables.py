"""Features in the cache."""

import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from offramp_export.cache import Entry

HASH = np.dtype("S32")


class FeatureTable:
    """One exit's features, by image hash.

    A shard holds each row's difference from their mean in float16, and then that mean in float32.
    What sets images apart thus keeps its precision, however alike they are.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def known(self) -> set[bytes]:
        return {image for shard, _ in self._shards() for image in shard["hash"].tolist()}

    def add(self, hashes: Sequence[bytes], features: NDArray[np.float32]) -> None:
        mean = features.mean(axis=0, dtype=np.float32)
        fields = [("hash", HASH), ("scale", np.float32), ("row", np.float16, mean.shape)]
        shard, differences = np.empty(len(hashes), fields), features - mean
        shard["hash"] = hashes
        shard["scale"] = np.abs(differences).max(axis=1).clip(np.finfo(np.float32).tiny)
        shard["row"] = differences / shard["scale"][:, np.newaxis]

        def write(path: Path) -> None:
            with path.open("wb") as file:  # `np.save` would hide that the disk is full
                npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(shard))
                file.write(shard.tobytes() + mean.tobytes())

        self._entry.add(f"{uuid.uuid4().hex}.npy", write)

    def read(self, hashes: Sequence[bytes]) -> NDArray[np.float32]:
        rows = {image: row for row, image in enumerate(hashes)}
        features, found = None, np.zeros(len(hashes), bool)
        for shard, mean in self._shards():
            if features is None:
                features = np.empty((len(hashes), len(mean)), np.float32)
            targets = np.array([rows.get(image, -1) for image in shard["hash"].tolist()])
            wanted, targets = shard[targets >= 0], targets[targets >= 0]
            features[targets] = wanted["row"] * wanted["scale"][:, np.newaxis] + mean
            found[targets] = True
        assert features is not None and found.all(), "features are extracted before they are read"
        return features

    def _shards(self) -> Iterator[tuple[NDArray[Any], NDArray[np.float32]]]:
        for path in self._entry.files("*.npy"):
            shard = np.load(path, mmap_mode="r")
            yield shard, np.fromfile(path, np.float32, offset=shard.offset + shard.nbytes)
