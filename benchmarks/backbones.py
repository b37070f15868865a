"""The benchmarks' backbones as ONNX files, converted once."""

from pathlib import Path

PRESETS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "resnet50": "hf://timm/resnet50.a1_in1k",
    "efficientnet_b0": "hf://timm/efficientnet_b0.ra_in1k",
    "mobilenetv3": "hf://timm/mobilenetv3_large_100.ra_in1k",
}
INCEPTION = "inception_resnet_v2"


def backbone_file(name: str, work: Path) -> Path:
    path = work / f"{name}.onnx"
    if not path.exists():
        from benchmarks.inception_weights import save_inception_resnet_v2
        from offramp_export.backbones.keras_source import convert

        work.mkdir(parents=True, exist_ok=True)
        spec = PRESETS.get(name, str(path.with_suffix(".keras")))
        if name == INCEPTION:
            save_inception_resnet_v2(Path(spec))
        convert(spec).save(path)
    return path


def keras_spec(name: str, work: Path) -> str:
    """For fine-tuning."""
    return PRESETS.get(name) or str(backbone_file(name, work).with_suffix(".keras"))


def preprocess_of(name: str) -> str | None:
    """The presets bring their own."""
    return "inception" if name == INCEPTION else None
