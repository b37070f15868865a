"""Failures that a user can mend. Each message names the cause and, if there is one, the remedy."""


class OfframpError(Exception):
    """Base of every expected failure; the command line prints it without a traceback."""


class UsageError(OfframpError, ValueError):
    """An argument is wrong, or two contradict each other."""


class ImageError(OfframpError, ValueError):
    """One image cannot be read."""


class DataError(OfframpError):
    """A folder or list of images cannot be used."""


class BackboneError(OfframpError):
    """The pretrained network cannot be loaded, converted or cut."""


class ModelError(OfframpError):
    """An exported model is damaged, or computes something that it should not."""


class DeviceError(OfframpError):
    """The device that was asked for cannot be used."""
