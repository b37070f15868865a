"""The user's images: read once, told apart by content, and cleared of what cannot be used."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from offramp.data.datasets import Dataset, find_images
from offramp.devices.choosing import Device
from offramp.errors import DataError, ImageError
from offramp.format.metadata import Recipe
from offramp.images.decoding import decode_all
from offramp.progress import track
from offramp_calibrate.evidence import UNKNOWN, Integers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Picture:
    path: Path
    hash: bytes  # of the pixels that the network sees, so a lossless copy is the same picture
    outline: bytes
    label: str | None = None
    groups: frozenset[bytes] = frozenset()  # digests; several if its copies were in several


def hash_of(pixels: NDArray[np.uint8]) -> bytes:
    return _digest(pixels.data)


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()


def outline_of(pixels: NDArray[np.uint8]) -> bytes:
    """256 bits that say where the picture gets brighter to the right, which few edits change."""
    grey = np.asarray(Image.fromarray(pixels).convert("L").resize((17, 16), Image.Resampling.BOX))
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes()


def outlines_of(pictures: Sequence[Picture]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(picture.outline for picture in pictures), np.uint8).reshape(
        -1, 32
    )


def group_names_of(pictures: Sequence[Picture]) -> NDArray[np.bytes_]:
    return np.array([b" ".join(sorted(picture.groups)) for picture in pictures], np.bytes_)


def class_numbers(labels: Sequence[str | None], classes: Sequence[str]) -> Integers:
    """Match labels to a model's classes by name. None becomes UNKNOWN."""
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    numbers[None] = UNKNOWN
    if strangers := sorted(str(label) for label in set(labels) - numbers.keys()):
        raise DataError(
            f"The model does not know the label {strangers[0]!r}"
            + (f", nor {len(strangers) - 1} more" if strangers[1:] else "")
            + ". `offramp inspect` lists its classes."
        )
    return np.array([numbers[label] for label in labels], np.int64)


def read_pictures(
    labelled: Dataset | None,
    unlabelled: str | os.PathLike[str] | None,
    recipe: Recipe,
    device: Device,
    keep: Callable[[bytes, NDArray[np.uint8]], object] = lambda digest, pixels: None,
) -> list[Picture]:
    """Each readable picture once, the labelled ones first. `keep` gets its hash and pixels."""
    rows: list[tuple[Path, str | None, str | None]] = []
    if labelled:
        rows += zip(labelled.paths, labelled.labels, labelled.groups, strict=True)
    if unlabelled is not None:
        found = list(find_images([unlabelled])) if Path(unlabelled).is_dir() else []
        if not found:
            raise DataError(f"{unlabelled} is not a folder with images in it.")
        rows += [(path, None, None) for path in found]

    pictures: dict[bytes, Picture] = {}
    unreadable = 0
    decoded = track(_decode([row[0] for row in rows], recipe, device), "Reading images", len(rows))
    for (path, label, group), pixels in zip(rows, decoded, strict=True):
        if isinstance(pixels, ImageError):
            log.warning("Skipped %s: %s", path, pixels)
            unreadable += 1
            continue
        digest = hash_of(pixels)
        keep(digest, pixels)
        first = pictures.get(digest, Picture(path, digest, outline_of(pixels), label))
        if label not in (None, first.label):
            raise DataError(
                f"{first.path} and {path} are the same image under two labels, "
                f"{first.label!r} and {label!r}. Remove one."
            )
        named = {_digest(group.encode(errors="replace"))} if group else set()
        pictures[digest] = replace(first, groups=first.groups | named)
    if unreadable:
        log.warning("Skipped %d unreadable of %d images.", unreadable, len(rows))
    if copies := len(rows) - unreadable - len(pictures):
        log.info("%d images are exact copies of others, and count once.", copies)
    return list(pictures.values())


def pixels_of(
    pictures: Sequence[Picture], recipe: Recipe, device: Device
) -> Iterator[NDArray[np.uint8]]:
    """Decode pictures again. A file that has changed since must not be filed under its old hash."""
    decoded = _decode([picture.path for picture in pictures], recipe, device)
    for picture, pixels in zip(pictures, decoded, strict=True):
        if isinstance(pixels, ImageError) or hash_of(pixels) != picture.hash:
            raise DataError(f"{picture.path} changed while it was in use. Run the command again.")
        yield pixels


def _decode(
    paths: Sequence[Path], recipe: Recipe, device: Device
) -> Iterator[NDArray[np.uint8] | ImageError]:
    return decode_all(paths, recipe, device.threads, ahead=2 * max(device.batch_size, 8))
