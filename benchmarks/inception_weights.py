"""Build the paper's InceptionResNetV2 in Keras from timm's copy of its ImageNet weights.

    python -m benchmarks.inception_weights OUT.keras

It takes pixels scaled to -1..1, so export it with `--preprocess inception`.
"""

import re
from pathlib import Path

import click
import keras
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "timm/inception_resnet_v2.tf_in1k"
# timm's modules, in the order in which Keras creates their layers.
STAGES = (
    *("conv2d_1a", "conv2d_2a", "conv2d_2b", "conv2d_3b", "conv2d_4a", "mixed_5b", "repeat"),
    *("mixed_6a", "repeat_1", "mixed_7a", "repeat_2", "block8", "conv2d_7b"),
)


def save_inception_resnet_v2(out: Path) -> None:
    """Write the network, with its ImageNet classifier, as a `.keras` file."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    model = keras.applications.InceptionResNetV2(weights=None)
    modules = [key.removesuffix(".weight") for key, value in weights.items() if value.ndim == 4]
    convolutions = [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D)]
    convolutions.sort(key=lambda layer: _numbers(layer.output.name))  # Keras counts its tensors
    norms = {
        layer.input.name: layer
        for layer in model.layers
        if isinstance(layer, keras.layers.BatchNormalization)
    }
    for layer, module in zip(convolutions, sorted(modules, key=_position), strict=True):
        kernel = weights[f"{module}.weight"].transpose(2, 3, 1, 0)
        if layer.use_bias:
            layer.set_weights([kernel, weights[f"{module}.bias"]])
            continue
        scale, shift, mean, variance = (
            weights[f"{module.removesuffix('.conv')}.bn.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        # Keras's batch normalisation has no scale here, so the kernel and the mean take it.
        layer.set_weights([kernel * scale])
        norms[layer.output.name].set_weights([shift, mean * scale, variance])
    model.get_layer("predictions").set_weights(
        [weights["classif.weight"].T, weights["classif.bias"]]
    )
    model.save(out)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _position(module: str) -> tuple[int, list[str]]:
    """Within a stage: blocks by number, then branches by name, then the block's `conv2d`."""
    stage, *parts = module.split(".")
    return STAGES.index(stage), [part.zfill(2) for part in parts]


@click.command(help=__doc__)
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
def main(out: Path) -> None:
    save_inception_resnet_v2(out)


if __name__ == "__main__":
    main()
