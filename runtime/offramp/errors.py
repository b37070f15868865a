"""Failures that a user can mend. Each message names the cause and, if there is one, the remedy."""

from collections.abc import Sequence


class OfframpError(Exception):
    """Base of every expected failure; the command line prints it without a traceback."""


class UsageError(OfframpError, ValueError):
    """An argument is wrong, or two contradict each other."""


class ImageError(OfframpError, ValueError):
    """One image cannot be read."""


class ImageTooLarge(ImageError):
    """It is past a limit on bytes or pixels."""


class DiskError(OfframpError):
    """A disk is full, or may not be written to."""


class DataError(OfframpError):
    """A folder or list of images cannot be used."""


class BackboneError(OfframpError):
    """The pretrained network cannot be loaded, converted or cut."""


class ModelError(OfframpError):
    """An exported model is damaged, or computes something that it should not."""


class DeviceError(OfframpError):
    """The device that was asked for cannot be used."""


def name_some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def first_line(error: Exception) -> str:
    """Enough of a library's error to quote in a message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
