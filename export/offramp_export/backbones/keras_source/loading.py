"""Find the network that a backbone spec names, with the size and scaling that it expects."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from offramp.errors import BackboneError, OfframpError, first_line
from offramp.extras import needs_extra
from offramp_export.backbones.imported import Normalisation
from offramp_export.backbones.keras_source.files import open_model
from offramp_export.backbones.processors import Processing, read_processor
from offramp_export.backbones.specs import TIMM, TRANSFORMERS, InMemory, is_named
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
        if isinstance(spec, InMemory):
            return _keras_network(_copy_of(spec.network), size)
        if spec.startswith("keras:"):
            return _application(spec.removeprefix("keras:"), size)
        if "://" in spec:
            return _preset(spec, size)
        path = Path(spec)
        if not path.exists():
            raise BackboneError(f"The backbone {spec} does not exist.")
        if path.is_dir():
            return _saved_model(path, size)
        with needs_extra("tensorflow"):
            return _keras_network(open_model(path), size)
    except OfframpError:
        raise
    except Exception as error:  # Keras reports even a failed download as a bare Exception
        raise BackboneError(f"Cannot load {spec}: {summary(error)}{_in_pytorch(spec)}") from error


def summary(error: Exception) -> str:
    """The last cause's first line, since Keras wraps it in pages of configuration."""
    while isinstance(cause := error.__cause__ or error.__context__, TypeError | ValueError):
        error = cause
    return first_line(error)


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
    with needs_extra("tensorflow"):
        import keras_hub  # slow, and only presets need it

    if converter := keras_hub.layers.ImageConverter.from_preset(handle):
        size = size or _fixed_size((None, *(converter.image_size or (None, None))))
        converter.image_size = None  # leaves only its scaling
        normalisation: Normalisation | None = measure_normalisation(converter)
        settings = {}
    else:
        own_size, normalisation, _ = _transformers_preprocessing(handle)
        size = size or own_size
        # A transformer's size is part of its layers, and DINOv2's own is 518 px.
        resamples = "position_embedding_shape" in _backbone_arguments(handle)
        settings = {"image_shape": (*size, 3)} if size and resamples else {}
    with redirect_stdout(None):  # some of its converters print a line for every weight
        model = keras_hub.models.Backbone.from_preset(handle, **settings)
    return _keras_network(model, size, normalisation)


def _backbone_arguments(handle: str) -> Collection[str]:
    from keras_hub.src.utils.preset_utils import get_preset_loader

    return inspect.signature(get_preset_loader(handle).check_backbone_class()).parameters


def _transformers_preprocessing(handle: str) -> Processing:
    """KerasHub does not read the file in which a Transformers repository states it."""
    from keras_hub.src.utils.preset_utils import check_file_exists, load_json

    if not check_file_exists(handle, _TRANSFORMERS_PREPROCESSING):
        return Processing()
    return read_processor(load_json(handle, _TRANSFORMERS_PREPROCESSING))


def _in_pytorch(spec: str) -> str:
    """Advice for a preset that failed."""
    if not spec.startswith("hf://"):
        return ""
    owner, _, name = spec.removeprefix("hf://").partition("/")
    other = f"{TIMM}{name}" if owner == "timm" else f"{TRANSFORMERS}{owner}/{name}"
    return f"\nKerasHub reads few architectures. With the torch extra, give {other} instead."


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


def _copy_of(model: Any) -> Any:
    """Conversion changes a model's settings, and the user may go on training theirs."""
    library = importlib.import_module("keras" if isinstance(model, keras.Model) else "tf_keras")
    classes = {type(layer).__name__: type(layer) for layer in model._flatten_layers()}
    with library.utils.custom_object_scope(classes):
        twin = library.models.clone_model(model)
    twin.set_weights(model.get_weights())
    return twin


def _keras_network(
    model: Any, size: Size | None, normalisation: Normalisation | None = None
) -> Network:
    shape = _only(model.inputs, "input").shape
    is_keras_3 = isinstance(model, keras.Model)
    structure = model.inputs[0] if hasattr(model, "add") else model.input  # a Sequential has `add`
    layers = list(model._flatten_layers(include_self=False))
    for layer in [model, *layers]:
        if is_keras_3:
            layer.dtype_policy = "float32"  # mixed precision was for training
        else:
            layer._set_dtype_policy("float32")
        if hasattr(layer, "layers"):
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
