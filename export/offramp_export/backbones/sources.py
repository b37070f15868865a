"""Where backbones come from: a table from the form of a spec to the code that reads it."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from loky import ProcessPoolExecutor  # unlike Python's, it does not run the user's script again

from offramp.errors import BackboneError, UsageError
from offramp.extras import needs_extra
from offramp.files import raise_if_forbidden
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.imported import Imported
from offramp_export.backbones.onnx_source import read_onnx
from offramp_export.backbones.specs import (
    TIMM,
    TRANSFORMERS,
    InMemory,
    as_spec,
    is_from,
    is_named,
    is_published,
)
from offramp_export.backbones.tuning import Tuner
from offramp_export.cache import Cache
from offramp_export.graph.image_input import Size

log = logging.getLogger(__name__)

DEFAULT_BACKBONES = (
    "hf://timm/mobilenetv3_small_100.lamb_in1k",
    "hf://timm/mobilenetv3_large_100.ra_in1k",
    "hf://timm/efficientnet_lite0.ra_in1k",
    "hf://timm/resnet50.a1_in1k",
    "hf://facebook/dinov2-small",
)
"""Chosen as docs/benchmarks.md describes. Their weights are under the Apache 2.0 licence."""

_NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}
_CONVERSION = 2  # raise it when a source converts the same spec differently


class Source(NamedTuple):
    takes: Callable[[str], bool]
    read: Callable[[str, Size | None], Imported]
    tune: Tuner | None = None


def short_name(name: str) -> str:
    """`resnet50` for hf://timm/resnet50.a1_in1k, and for resnet50.onnx."""
    return re.sub(r"[,@\s]", "_", re.split("[/:]", name)[-1].partition(".")[0])


def load_backbone(backbone: object, input_size: Size | None = None) -> Backbone:
    spec = as_spec(backbone)
    return Backbone.of(_source_of(spec).read(spec, input_size), spec, input_size)


def load_backbones(
    specs: Sequence[str], sizes: Sequence[Size | None], cache: Cache
) -> list[Backbone]:
    """A published one is converted only once, and after that needs no framework."""
    for spec in specs:
        _source_of(spec)  # a missing file is reported before any slow conversion
    wanted = list(zip(specs, sizes, strict=True))
    paths = _converted([each for each in wanted if is_published(each[0])], cache)
    backbones = [
        Backbone.of(read_onnx(paths[each]), *each) if each in paths else load_backbone(*each)
        for each in wanted
    ]
    seen: Counter[str] = Counter()
    for backbone in backbones if len(backbones) > 1 else ():
        name = short_name(backbone.name)
        seen[name.lower()] += 1
        backbone.prefix = f"{name}:" if seen[name.lower()] == 1 else f"{name}-{seen[name.lower()]}:"
    return backbones


def tuner_for(spec: str) -> Tuner:
    if tune := _source_of(spec).tune:
        return tune
    raise UsageError(
        "--fine-tune trains in Keras, so it needs a .keras or .h5 file, keras:APPLICATION or "
        f"hf://OWNER/PRESET, not {spec}."
    )


def _converted(
    wanted: Sequence[tuple[str, Size | None]], cache: Cache
) -> dict[tuple[str, Size | None], Path]:
    """In another process, since a framework would hold on to gigabytes until the export ends."""

    def convert(spec: str, size: Size | None, path: Path) -> None:
        log.info("Converting %s.", spec)
        converter.submit(_convert, spec, size, path).result()

    entries = {each: cache.entry(*each, version("offramp"), _CONVERSION) for each in wanted}
    if not entries:
        return {}
    with warnings.catch_warnings(), ProcessPoolExecutor(1, env=_NO_GPU) as converter:
        warnings.filterwarnings("ignore", "A worker")  # loky restarts it as it grows, as it should
        return {x: entries[x].file("backbone.onnx", partial(convert, *x)) for x in entries}


def _convert(spec: str, size: Size | None, path: Path) -> None:
    _source_of(spec).read(spec, size).save(path)


def _source_of(spec: str) -> Source:
    if not (is_named(spec) or isinstance(spec, InMemory) or Path(spec).exists()):
        raise_if_forbidden(Path(spec))
        raise BackboneError(
            f"There is no file {spec}. A backbone is an .onnx, .keras or .h5 file, a SavedModel "
            "folder, timm:NAME, transformers:REPO, keras:APPLICATION or hf://OWNER/PRESET."
        )
    return next(source for source in _SOURCES if source.takes(spec))


def _ends_in(*suffixes: str) -> Callable[[str], bool]:
    return lambda spec: Path(spec).suffix.lower() in suffixes


def _keras() -> ModuleType:
    with needs_extra("tensorflow"):
        from offramp_export.backbones import keras_source
    return keras_source


def _torch(spec: str, size: Size | None) -> Imported:
    with needs_extra("torch"):
        from offramp_export.backbones import torch_source
    return torch_source.convert(spec, size)


def _refuse_object(spec: str, size: Size | None) -> Imported:
    raise UsageError(f"A backbone is a spec, a torch.nn.Module or a keras.Model, not a {spec}.")


def _refuse_pytorch(spec: str, size: Size | None) -> Imported:
    raise BackboneError(
        f"{spec} looks like a PyTorch file. Load it in Python, and give the module to "
        "offramp_export.export, or write an .onnx file with torch.onnx.export."
    )


_KERAS = Source(is_named, lambda *args: _keras().convert(*args), lambda *args: _keras().tune(*args))
_SOURCES = [
    Source(lambda spec: spec.startswith((TIMM, TRANSFORMERS)) or is_from(spec, "torch"), _torch),
    _KERAS._replace(
        takes=lambda spec: is_from(spec, "keras") or is_from(spec, "tf_keras"), tune=None
    ),
    Source(lambda spec: isinstance(spec, InMemory), _refuse_object),
    _KERAS,
    _KERAS._replace(takes=_ends_in(".keras", ".h5", ".hdf5")),
    Source(_ends_in(".onnx"), lambda spec, size: read_onnx(Path(spec))),
    Source(_ends_in(".ckpt", ".pt", ".pt2", ".pth", ".safetensors"), _refuse_pytorch),
    _KERAS._replace(takes=lambda spec: True, tune=None),  # a SavedModel, which cannot be trained
]
