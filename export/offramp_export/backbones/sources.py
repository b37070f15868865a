"""Where backbones come from: a table from the form of a spec to the code that reads it."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from offramp.errors import BackboneError, UsageError
from offramp.extras import needs_extra
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.imported import Imported
from offramp_export.backbones.onnx_source import read_onnx
from offramp_export.backbones.tuning import Tuner
from offramp_export.graph.image_input import Size


class Source(NamedTuple):
    takes: Callable[[str], bool]
    read: Callable[[str, Size | None], Imported]
    tune: Tuner | None = None


def is_named(spec: str) -> bool:
    """As opposed to a path."""
    return spec.startswith("keras:") or "://" in spec


def load_backbone(spec: str | Path, input_size: Size | None = None) -> Backbone:
    spec = str(spec)
    imported = _source_of(spec).read(spec, input_size)
    return Backbone.of(imported, spec if is_named(spec) else Path(spec).name, input_size)


def tuner_for(spec: str) -> Tuner:
    if tune := _source_of(spec).tune:
        return tune
    raise UsageError(
        "--fine-tune trains in Keras, so it needs a .keras or .h5 file, keras:APPLICATION or "
        f"hf://OWNER/PRESET, not {spec}."
    )


def _source_of(spec: str) -> Source:
    if not is_named(spec) and not Path(spec).exists():
        raise BackboneError(
            f"There is no file {spec}. A backbone is an .onnx, .keras or .h5 file, a SavedModel "
            "folder, keras:APPLICATION or hf://OWNER/PRESET."
        )
    return next(source for source in _SOURCES if source.takes(spec))


def _ends_in(*suffixes: str) -> Callable[[str], bool]:
    return lambda spec: Path(spec).suffix.lower() in suffixes


def _keras() -> ModuleType:
    with needs_extra("tensorflow"):
        from offramp_export.backbones import keras_source
    return keras_source


def _refuse_pytorch(spec: str, size: Size | None) -> Imported:
    raise BackboneError(
        f"{spec} looks like a PyTorch file. Write an .onnx file with torch.onnx.export, "
        "as docs/backbones.md shows."
    )


_KERAS = Source(is_named, lambda *args: _keras().convert(*args), lambda *args: _keras().tune(*args))
_SOURCES = [
    _KERAS,
    _KERAS._replace(takes=_ends_in(".keras", ".h5", ".hdf5")),
    Source(_ends_in(".onnx"), lambda spec, size: read_onnx(Path(spec))),
    Source(_ends_in(".ckpt", ".pt", ".pt2", ".pth", ".safetensors"), _refuse_pytorch),
    _KERAS._replace(takes=lambda spec: True, tune=None),  # a SavedModel, which cannot be trained
]
