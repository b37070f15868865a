"""A backbone from timm, from Transformers or from a PyTorch module. This imports PyTorch."""

import copy
import io
import logging
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnx
import torch

from offramp.errors import BackboneError, OfframpError, first_line
from offramp.extras import needs_extra
from offramp.images.framing import Fit, Framing
from offramp_export.backbones.imported import Imported
from offramp_export.backbones.processors import Processing, read_processor, scaled_up
from offramp_export.backbones.specs import TIMM, TRANSFORMERS, InMemory
from offramp_export.graph.building import OPSET, with_outputs
from offramp_export.graph.image_input import Size, find_image_input
from offramp_export.graph.probes import Probe
from offramp_export.graph.walking import name_of

log = logging.getLogger(__name__)

_USUAL_SIZE = (224, 224)
_TOLERANCE = 0.005  # of the largest output
_TIMMS_FITS: dict[str, Fit] = {"center": "crop", "squash": "squash", "border": "pad"}


def convert(spec: str, size: Size | None = None) -> Imported:
    try:
        with needs_extra("torch"), warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")  # tracing warns of every shape that it reads
            module, processing = _load(spec, size)
            if not (size or processing.size):
                log.info("%s does not state its input size, so it gets 224 px.", spec)
            size = size or processing.size or _USUAL_SIZE
            imported = _traced(module.eval().float().cpu(), size)
            classes = _classes_of(module)
    except OfframpError:
        raise
    except Exception as error:  # each library has its own for a wrong name or a failed download
        raise BackboneError(f"Cannot load {spec}: {first_line(error)}") from error
    return imported._replace(
        input_size=size,
        normalisation=processing.normalisation,
        classes=classes,
        framing=processing.framing,
    )


def _load(spec: str, size: Size | None) -> tuple[Any, Processing]:
    if isinstance(spec, InMemory):
        module = copy.deepcopy(spec.network)  # the user's stays in its mode, and on its device
    elif spec.startswith(TIMM):
        module = _from_timm(spec.removeprefix(TIMM), size)
    else:
        return _from_transformers(spec.removeprefix(TRANSFORMERS))
    return module, _timms_processing(getattr(module, "pretrained_cfg", None))


def _from_timm(name: str, size: Size | None) -> Any:
    import timm

    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    module = timm.create_model(name, pretrained=True)
    if size and module.pretrained_cfg.get("fixed_input_size"):
        return timm.create_model(name, pretrained=True, img_size=size)
    return module


def _timms_processing(config: Any) -> Processing:
    if not (config and config.get("input_size") and config.get("mean")):
        return Processing()
    framing = None
    if (interpolation := config.get("interpolation", "bicubic")) in ("bicubic", "bilinear"):
        fit = _TIMMS_FITS[config.get("crop_mode") or "center"]
        fraction = config.get("crop_pct") or 0.875
        framing = Framing(fit, fraction, interpolation) if fraction <= 1 else None
    _, height, width = config["input_size"]
    return Processing((height, width), scaled_up(config["mean"], config["std"]), framing)


def _from_transformers(repository: str) -> tuple[Any, Processing]:
    import transformers

    transformers.logging.set_verbosity_error()
    kinds = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
    classifies = any("ForImageClassification" in name for name in kinds.architectures or ())
    loader = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    module = loader.from_pretrained(repository, trust_remote_code=False)
    if not classifies:
        module = getattr(module, "vision_model", module)  # CLIP has a text model beside it
    processor = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    return module, read_processor(processor.to_dict())


def _classes_of(module: Any) -> list[str] | None:
    """`classifier.py` ignores them if they are not as many as the outputs."""
    if names := getattr(getattr(module, "config", None), "id2label", None):
        return [str(names[index]) for index in sorted(names)]
    if not (config := getattr(module, "pretrained_cfg", None)):
        return None
    if config.get("label_names"):
        return list(map(str, config["label_names"]))
    import timm.data

    subset = timm.data.infer_imagenet_subset(module)
    return list(timm.data.ImageNetInfo(subset).label_descriptions()) if subset else None


def _traced(module: Any, size: Size) -> Imported:
    """The older exporter is many times quicker, and the newer knows more operators."""
    weights = (weight for weight in module.parameters() if weight.ndim == 4)
    channels = 1 if next(weights, torch.zeros(1, 3)).shape[1] == 1 else 3
    example = torch.randn(2, channels, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = _first_tensor(module(example)).numpy()
    try:
        torch.onnx.export(
            module, (example,), file := io.BytesIO(), dynamo=False, opset_version=OPSET,
            input_names=["images"], dynamic_axes={"images": {0: "batch"}},
        )  # fmt: skip
        proto = onnx.load_from_string(file.getvalue())
    except Exception:  # its failures share no narrower base
        shapes = ({0: "batch"},)
        program = torch.onnx.export(
            module, (example,), dynamo=True, dynamic_shapes=shapes, opset_version=OPSET,
            verbose=False,
        )  # fmt: skip
        proto = program.model_proto
    imported = Imported.of(proto)
    output = name_of(imported.model.graph.outputs[0])
    model = with_outputs(imported.model, [output])
    actual = Probe(model, find_image_input(model.graph), values=[output]).on(example.numpy())[1]
    if not np.abs(actual[output] - expected).max() <= _TOLERANCE * np.abs(expected).max():
        raise BackboneError("The converted backbone's outputs differ from PyTorch's.")
    return imported._replace(model=model)


def _first_tensor(output: Any) -> Any:
    """Transformers gives logits or the last hidden state first, and other things after."""
    while not isinstance(output, torch.Tensor):
        output = next(iter(output.values() if hasattr(output, "values") else output))
    return output
