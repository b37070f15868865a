"""The benchmarks' backbones as ONNX files, converted once."""

import os
import subprocess
import sys
from pathlib import Path

import click
import onnx

from offramp.files import writing
from offramp_export.backbones.imported import Imported, Normalisation
from offramp_export.backbones.preprocessing import PRESETS as PREPROCESSING
from offramp_export.backbones.sources import DEFAULT_BACKBONES

PRESETS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "resnet50": "hf://timm/resnet50.a1_in1k",
    "efficientnet_b0": "hf://timm/efficientnet_b0.ra_in1k",
    "mobilenetv3_small": "hf://timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3": "hf://timm/mobilenetv3_large_100.ra_in1k",
    "efficientnet_lite0": "hf://timm/efficientnet_lite0.ra_in1k",
    "dinov2": "hf://facebook/dinov2-small",
}
INCEPTION, MOBILENET_V4, DEFAULT_SET = "inception_resnet_v2", "mobilenetv4", "default"


def backbone_specs(names: str, work: Path) -> list[str]:
    """Of one name, of several with + between them, or of the default set."""
    if names == DEFAULT_SET:
        return list(DEFAULT_BACKBONES)
    return [str(backbone_file(name, work)) for name in names.split("+")]


def backbone_file(name: str, work: Path) -> Path:
    path = work / f"{name}.onnx"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        with writing(path) as scratch:
            (_from_timm(path) if name == MOBILENET_V4 else _from_keras(name, path)).save(scratch)
    return path


def _from_keras(name: str, path: Path) -> Imported:
    from benchmarks.inception_weights import save_inception_resnet_v2
    from offramp_export.backbones.keras_source import convert

    if name == INCEPTION:
        save_inception_resnet_v2(path.with_suffix(".keras"))
    return convert(PRESETS.get(name, str(path.with_suffix(".keras"))))


def _from_timm(path: Path) -> Imported:
    """KerasHub cannot read MobileNetV4, so this needs PyTorch."""
    script, traced = Path(__file__).parent / "scripts/export_from_timm.py", path.with_suffix(".raw")
    python = os.environ.get("TORCH_PYTHON", sys.executable)
    subprocess.run([python, script, "mobilenetv4_conv_small.e2400_r224_in1k", traced], check=True)
    imported = Imported.of(onnx.load(traced, "protobuf"))
    traced.unlink()
    mean, std = (list(PREPROCESSING["imagenet"][key]) for key in ("mean", "std"))
    return imported._replace(normalisation=Normalisation(mean=mean, std=std, bgr=False))


def keras_spec(name: str, work: Path) -> str:
    """For fine-tuning."""
    return PRESETS.get(name) or str(backbone_file(name, work).with_suffix(".keras"))


def preprocess_of(name: str) -> str | None:
    """The presets bring their own."""
    return "inception" if name == INCEPTION else None


@click.command()
@click.argument("names", nargs=-1, required=True, type=click.Choice([*PRESETS, MOBILENET_V4]))
@click.option("--out", type=Path, default=Path("build/benchmarks"), show_default=True)
def main(names: tuple[str, ...], out: Path) -> None:
    """Write backbones as ONNX files that carry their preprocessing, to use offline."""
    for name in names:
        print(backbone_file(name, out))


if __name__ == "__main__":
    main()
