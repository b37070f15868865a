"""Open a .keras or .h5 file, whichever Keras wrote it, without running any code from it."""

import inspect
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras

from offramp.errors import BackboneError

_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|image|__operators__)\.\w+|cast|clip_by_value|concat"
    r"|convert_to_tensor|expand_dims|identity|pad|repeat|reshape|reverse|roll|shape|split|squeeze"
    r"|stack|tile|transpose|unstack|where|einsum|gather|broadcast_to)"
)


def open_model(path: Path) -> Any:
    version, config = _describe(path)
    if _holds_code(config):
        raise BackboneError(
            f"{path} holds Python code, such as a Lambda layer, which Offramp does not run.\n"
            "If you trust it, load it in Keras and write a SavedModel with model.export(FOLDER)."
        )
    if version.startswith("2"):
        import tf_keras

        return tf_keras.models.load_model(path, compile=False)
    layers: dict[str, Any] = _application_layers()
    if not zipfile.is_zipfile(path):
        layers |= _operations() | {"DepthwiseConv2D": _DepthwiseConv2D}
    return keras.saving.load_model(path, custom_objects=layers, compile=False, safe_mode=True)


def _describe(path: Path) -> tuple[str, Any]:
    """The version of Keras that wrote it, and its layers' settings."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return version, json.loads(archive.read("config.json"))
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise BackboneError(f"{path} holds only weights. Save the model with model.save.")
        version = file.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else str(version)
        return version, json.loads(file.attrs["model_config"])


def _holds_code(config: Any) -> bool:
    """Keras 2 has no safe mode for .h5 files, and its op layers may name any of TensorFlow's."""
    if isinstance(config, list):
        return any(map(_holds_code, config))
    if not isinstance(config, dict):
        return False
    if config.get("class_name") == "TFOpLambda":
        return not _ARITHMETIC.fullmatch(str(config["config"].get("function")))
    is_code = config.get("class_name") == "__lambda__" or "function_type" in config
    return is_code or _holds_code(list(config.values()))


def _application_layers() -> dict[str, type]:
    """The layers that Keras's applications define for themselves, which files cannot find."""
    return {
        name: member
        for _, build in inspect.getmembers(keras.applications, inspect.isfunction)
        for name, member in inspect.getmembers(inspect.getmodule(build), inspect.isclass)
        if member.__module__ == build.__module__
    }


def _operations() -> dict[str, Any]:
    """An .h5 file lists an operation such as `x / 127.5` as a layer, which Keras cannot find."""
    modules = {inspect.getmodule(example) for example in (keras.ops.add, keras.ops.relu)}
    found = {
        name: member
        for module in modules
        for name, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, keras.Operation) and member is not keras.Operation
    }
    shared = found.keys() & vars(keras.layers).keys()
    return found | {
        name: _LayerOrOperation(getattr(keras.layers, name), found[name]) for name in shared
    }


@dataclass
class _LayerOrOperation:
    """Some, such as Add, are the name of both. Only a layer's settings say if it is trainable."""

    layer: Any
    operation: Any

    def from_config(self, config: dict[str, Any]) -> Any:
        return (self.layer if "trainable" in config else self.operation).from_config(config)


class _DepthwiseConv2D(keras.layers.DepthwiseConv2D):  # type: ignore[misc]
    """Keras 2 wrote a `groups` that it never used, and some tools still copy it."""

    def __init__(self, *arguments: Any, groups: int = 1, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
