"""What to install when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from offramp.errors import OfframpError


@contextmanager
def needs_extra(extra: str, failure: type[OfframpError] = OfframpError) -> Iterator[None]:
    """Turn a failed import in the block into the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = "cpu" if error.name == "onnxruntime" else extra
        raise failure(
            f"{error.name} is not installed. In a clone of Offramp run: pip install '.[{extra}]'\n"
            f"or, from its git URL: pip install 'offramp[{extra}] @ git+URL'"
        ) from error
