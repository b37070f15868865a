"""Find the network that a backbone spec names, with the size and scaling that it expects."""

import difflib
import inspect
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from offramp.errors import BackboneError, OfframpError
from offramp_export.backbones.backbone import is_named
from offramp_export.backbones.imported import Normalisation
from offramp_export.graph.image_input import Size

IMAGENET_SIZE = (224, 224)
_TRANSFORMERS_PREPROCESSING = "preprocessor_config.json"


@dataclass(frozen=True)
class Network:
    """A function from a batch of channels-last images to one tensor."""

    run: Callable[[Any], Any]
    layers: list[Any]
    size: Size | None
    channels: int
    normalisation: Normalisation | None = None


def load(spec: str, size: Size | None) -> Network:
    """Load a Keras application, a KerasHub preset, a Keras file or a SavedModel folder."""
    if is_named(spec):  # or unnamed layers are numbered on from the last network's
        keras.backend.clear_session()
    try:
        if spec.startswith("keras:"):
            return _application(spec.removeprefix("keras:"), size)
        if "://" in spec:
            return _preset(spec, size)
        path = Path(spec)
        if not path.exists():
            raise BackboneError(f"The backbone {spec} does not exist.")
        return _saved_model(path, size) if path.is_dir() else _keras_file(path, size)
    except OfframpError:
        raise
    except Exception as error:  # Keras reports even a failed download as a bare Exception
        raise BackboneError(f"Cannot load {spec}: {summary(error)}") from error


def summary(error: Exception, limit: int | None = 300) -> str:
    """The last cause's first line, since Keras wraps it in pages of configuration."""
    while isinstance(cause := error.__cause__ or error.__context__, TypeError | ValueError):
        error = cause
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__


def _application(name: str, size: Size | None) -> Network:
    builders = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    if name not in builders:
        by_lower = {known.lower(): known for known in builders}
        nearest = difflib.get_close_matches(name.lower(), by_lower, cutoff=0)
        names = ", ".join(by_lower[match] for match in nearest)
        raise BackboneError(f"Keras has no application {name!r}. The nearest are {names}.")
    build = builders[name]
    # Only a model with its classifier states the size that it was trained at.
    size = size or _fixed_size(build(weights=None).input_shape) or IMAGENET_SIZE
    model = build(weights="imagenet", include_top=False, input_shape=(*size, 3))
    preprocess = vars(inspect.getmodule(build))["preprocess_input"]
    return _keras_network(model, size, measure_normalisation(preprocess))


def _preset(handle: str, size: Size | None) -> Network:
    import keras_hub  # slow, and only presets need it

    if converter := keras_hub.layers.ImageConverter.from_preset(handle):
        size = size or _fixed_size((None, *(converter.image_size or (None, None))))
        converter.image_size = None  # leaves only its scaling
        normalisation: Normalisation | None = measure_normalisation(converter)
        settings = {}
    else:
        size, normalisation = _transformers_preprocessing(handle, size)
        # A transformer's size is part of its layers, and DINOv2's own is 518 px.
        resamples = "position_embedding_shape" in _backbone_arguments(handle)
        settings = {"image_shape": (*size, 3)} if size and resamples else {}
    with redirect_stdout(None):  # some of its converters print a line for every weight
        model = keras_hub.models.Backbone.from_preset(handle, **settings)
    return _keras_network(model, size, normalisation)


def _backbone_arguments(handle: str) -> Collection[str]:
    from keras_hub.src.utils.preset_utils import get_preset_loader

    return inspect.signature(get_preset_loader(handle).check_backbone_class()).parameters


def _transformers_preprocessing(
    handle: str, size: Size | None
) -> tuple[Size | None, Normalisation | None]:
    """KerasHub does not read the file in which a Transformers repository states it."""
    from keras_hub.src.utils.preset_utils import check_file_exists, load_json

    if not check_file_exists(handle, _TRANSFORMERS_PREPROCESSING):
        return size, None
    settings = load_json(handle, _TRANSFORMERS_PREPROCESSING)
    sides = settings.get("crop_size") or settings.get("size")
    if isinstance(sides, dict):
        sides = (
            sides.get("height", sides.get("shortest_edge")),
            sides.get("width", sides.get("shortest_edge")),
        )
    size = size or _fixed_size((None, *np.broadcast_to(sides, 2).tolist()))
    if not (settings.get("do_normalize") and "image_mean" in settings):
        return size, None
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = (
        np.divide(settings[x], scale).round(3).tolist() for x in ("image_mean", "image_std")
    )
    return size, {"mean": mean, "std": std, "bgr": False}


def _keras_file(path: Path, size: Size | None) -> Network:
    try:
        model = keras.saving.load_model(
            path, custom_objects=_application_layers(), compile=False, safe_mode=True
        )
    except (ValueError, TypeError) as error:
        if "safe_mode" not in summary(error, limit=None):
            raise
        raise BackboneError(
            f"{path} holds Python code, such as a Lambda layer, which Offramp does not run.\n"
            "If you trust it, load it in Keras and write a SavedModel with model.export(FOLDER)."
        ) from error
    return _keras_network(model, size)


def _application_layers() -> dict[str, type]:
    """The layers that Keras's applications define for themselves, which files cannot find."""
    return {
        name: member
        for _, build in inspect.getmembers(keras.applications, inspect.isfunction)
        for name, member in inspect.getmembers(inspect.getmodule(build), inspect.isclass)
        if member.__module__ == build.__module__
    }


def _saved_model(folder: Path, size: Size | None) -> Network:
    saved = tf.saved_model.load(str(folder))
    signatures = dict(saved.signatures)
    key = "serving_default" if "serving_default" in signatures else _only(signatures, "signature")
    inputs = saved.signatures[key].structured_input_signature[1]
    name = _only(inputs, "input")
    shape = inputs[name].shape.as_list()

    def run(images: Any) -> Any:
        # Going through `saved` keeps its variables alive.
        outputs = saved.signatures[key](**{name: tf.cast(images, inputs[name].dtype)})
        return _only(outputs.values(), "output")

    channels = _channels(shape)
    return Network(run, [], size or _fixed_size(shape), channels)


def _keras_network(
    model: Any, size: Size | None, normalisation: Normalisation | None = None
) -> Network:
    shape = _only(model.inputs, "input").shape
    structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    layers = model._flatten_layers(include_self=False)
    for layer in [model, *layers]:
        layer.dtype_policy = "float32"  # mixed precision was for training
        if isinstance(layer, keras.Model):
            layer.input_spec = None  # or it refuses any size but the one it was built at

    def run(images: Any) -> Any:
        outputs = model(keras.tree.pack_sequence_as(structure, [images]), training=False)
        return _only(keras.tree.flatten(outputs), "output")

    channels = _channels(shape)
    return Network(run, layers, size or _fixed_size(shape), channels, normalisation)


def measure_normalisation(preprocess: Callable[[Any], Any]) -> Normalisation:
    """Read an affine preprocessing function from what it makes of black, red, green and blue."""
    pixels = np.vstack([np.zeros(3), 255 * np.eye(3)]).astype(np.float32)
    black, *primaries = np.array(preprocess(pixels.reshape(1, 1, 4, 3)), np.float64)[0, 0]
    gains = (np.array(primaries) - black) / 255  # [colour, network channel]
    std = 1 / gains.sum(axis=0)
    mean = 0 - black * std
    return {"mean": mean.round(3).tolist(), "std": std.round(3).tolist(), "bgr": bool(gains[0, 2])}


def _fixed_size(shape: Any) -> Size | None:
    height, width = shape[1:3]
    return (height, width) if height and width else None


def _channels(shape: Any) -> int:
    if len(shape) != 4 or shape[3] not in (1, 3, 4, None) or shape[1] == 3 != shape[3]:
        raise BackboneError(
            f"The backbone's input is {tuple(shape)}; it must be batch × height × width × channels."
        )
    return int(shape[3] or 3)


def _only(items: Any, what: str) -> Any:
    if len(items) != 1:
        raise BackboneError(
            f"The backbone has {len(items)} {what}s. Save it again with exactly one {what}."
        )
    return next(iter(items))
