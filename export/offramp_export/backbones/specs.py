"""The ways to say which backbone is meant."""

import os
from pathlib import Path
from typing import Any

TIMM, TRANSFORMERS, KERAS = "timm:", "transformers:", "keras:"


class InMemory(str):
    """A PyTorch or Keras model as a spec. Its text, which names its exits, is its class's name."""

    network: Any

    @classmethod
    def of(cls, network: Any) -> InMemory:
        spec = cls(type(network).__name__)
        spec.network = network
        return spec


def as_spec(backbone: Any) -> str:
    if isinstance(backbone, str):
        return backbone
    return os.fsdecode(backbone) if isinstance(backbone, os.PathLike) else InMemory.of(backbone)


def is_from(spec: str, package: str) -> bool:
    """Whether it is a model of that framework, which need not be imported to tell."""
    kinds = type(spec.network).__mro__ if isinstance(spec, InMemory) else ()
    return any(kind.__module__.partition(".")[0] == package for kind in kinds)


def is_named(spec: str) -> bool:
    """As opposed to a path or an object."""
    return spec.startswith((KERAS, TIMM, TRANSFORMERS)) or "://" in spec


def is_published(spec: str) -> bool:
    """Whether it comes from a hub, and so is not changed by the user between two exports."""
    is_local = "local-dir:" in spec or Path(spec.partition(":")[2]).exists()
    return "://" in spec or (spec.startswith((TIMM, TRANSFORMERS)) and not is_local)
