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

from offramp.auditing import LOOKS, looks_of
from offramp.data.datasets import Dataset
from offramp.data.walking import find_images
from offramp.devices.choosing import Device
from offramp.errors import DataError, ImageError
from offramp.files import raise_if_forbidden
from offramp.format.metadata import Recipe
from offramp.images.decoding import decode_all
from offramp.progress import track
from offramp_calibrate.evidence import UNKNOWN, Floats, Integers
from offramp_calibrate.sketches import outline_of, signature_of

log = logging.getLogger(__name__)

_FLAT_TONES, _FLAT_SHARE = 6, 0.8


@dataclass(frozen=True)
class Picture:
    path: Path
    hash: bytes  # of the pixels that the network sees, so a lossless copy is the same picture
    outline: bytes
    signature: bytes
    is_flat: bool  # whether it is nearly all in a few tones, as a mask is
    looks: tuple[float, ...]
    label: str | None = None
    groups: frozenset[bytes] = frozenset()  # digests; several if its copies were in several

    @classmethod
    def of(cls, path: Path, pixels: NDArray[np.uint8], label: str | None = None) -> Picture:
        grey = Image.fromarray(pixels).convert("L")
        commonest = sum(sorted(grey.histogram())[-_FLAT_TONES:])
        is_flat = commonest > _FLAT_SHARE * grey.width * grey.height
        sketches = outline_of(grey), signature_of(grey)
        return cls(path, hash_of(pixels), *sketches, is_flat, looks_of(pixels), label)


def hash_of(pixels: NDArray[np.uint8]) -> bytes:
    return _digest(pixels.data)


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()


def looks_in(pictures: Sequence[Picture]) -> Floats:
    return np.array([picture.looks for picture in pictures], np.float32).reshape(-1, len(LOOKS))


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


def find_unlabelled(
    folder: str | os.PathLike[str] | None, include: Sequence[str] = ()
) -> list[Path]:
    if folder is None:
        return []
    if not (Path(folder).is_dir() and (found := list(find_images([folder], include)))):
        raise_if_forbidden(Path(folder))
        raise DataError(f"{folder} is not a folder with images in it.")
    return found


def read_pictures(
    labelled: Dataset | None,
    unlabelled: Sequence[Path],
    recipe: Recipe,
    device: Device,
    keep: Callable[[bytes, NDArray[np.uint8]], object] = lambda digest, pixels: None,
) -> list[Picture]:
    """Each readable picture once, the labelled ones first. `keep` gets its hash and pixels."""
    rows: list[tuple[Path, str | None, str | None]] = []
    if labelled:
        rows += zip(labelled.paths, labelled.labels, labelled.groups, strict=True)
    rows += ((path, None, None) for path in unlabelled)

    pictures: dict[bytes, Picture] = {}
    disputed: dict[bytes, list[Picture]] = {}
    unreadable = 0
    decoded = track(_decode([row[0] for row in rows], recipe, device), "Reading images", len(rows))
    for (path, label, group), pixels in zip(rows, decoded, strict=True):
        if isinstance(pixels, ImageError):
            log.warning("Skipped %s: %s", path, pixels)
            unreadable += 1
            continue
        picture = Picture.of(path, pixels, label)
        keep(picture.hash, pixels)
        first = pictures.get(picture.hash, picture)
        if label not in (None, first.label):
            disputed.setdefault(picture.hash, [first]).append(picture)
        named = {_digest(group.encode(errors="replace"))} if group else set()
        pictures[picture.hash] = replace(first, groups=first.groups | named)
    for first, other, *_ in disputed.values():
        log.warning(
            "Left out, as one image under two labels: %s (%s) and %s (%s).",
            *(first.path, first.label, other.path, other.label),
        )
    if unreadable:
        log.warning("Skipped %d unreadable of %d images.", unreadable, len(rows))
    relabelled = sum(len(each) - 1 for each in disputed.values())
    if copies := len(rows) - unreadable - len(pictures) - relabelled:
        log.info("%d images are exact copies of others, and count once.", copies)
    return [picture for digest, picture in pictures.items() if digest not in disputed]


def pixels_of(
    pictures: Sequence[Picture], recipe: Recipe, device: Device
) -> Iterator[NDArray[np.uint8]]:
    """As they were first read. A file that has changed must not be filed under its old hash."""
    for picture, pixels in decode_again(pictures, recipe, device):
        if hash_of(pixels) != picture.hash:
            raise _changed(picture)
        yield pixels


def decode_again(
    pictures: Sequence[Picture], recipe: Recipe, device: Device
) -> Iterator[tuple[Picture, NDArray[np.uint8]]]:
    """By any recipe, so the pixels need not be those that were hashed."""
    decoded = _decode([picture.path for picture in pictures], recipe, device)
    for picture, pixels in zip(pictures, decoded, strict=True):
        if isinstance(pixels, ImageError):
            raise _changed(picture)
        yield picture, pixels


def _changed(picture: Picture) -> DataError:
    return DataError(f"{picture.path} changed while it was in use. Run the command again.")


def _decode(
    paths: Sequence[Path], recipe: Recipe, device: Device
) -> Iterator[NDArray[np.uint8] | ImageError]:
    return decode_all(paths, recipe, device.threads, ahead=2 * max(device.batch_size, 8))
