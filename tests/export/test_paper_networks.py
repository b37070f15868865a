"""The paper's exits by their Keras names. The weights are random: most cannot be downloaded."""

import re

import numpy as np
import pytest

import offramp
import tiny
from offramp.images.reading import read_image
from offramp_export.backbones import keras_source  # noqa: F401 (it chooses Keras's backend)
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, open_job
from offramp_export.write.folder import write_model

# isort: split
import keras


def assert_close(ours, theirs):
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs - theirs.mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("application", "exits"),
    [
        ("InceptionResNetV2", ["mixed_5b", "block17_17_ac", "block8_5_ac"]),
        ("ResNet152", ["conv4_block1_out", "conv4_block36_out"]),
        ("ResNet152V2", ["conv4_block1_out", "conv4_block36_out"]),
        ("EfficientNetB7", ["block6b_add", "block6f_add", "block7b_add"]),
    ],
)
def test_the_stages_reproduce_keras(application, exits, tmp_path):
    keras.utils.set_random_seed(0)
    data = tiny.write_pictures(tmp_path / "data", each=4)
    pixels = np.stack([read_image(path, None) for path in sorted(data.glob("*/*"))])
    build = getattr(keras.applications, application)
    network = build(weights=None, include_top=False, input_shape=pixels.shape[1:])
    # Batch norms that fit the images keep so deep a network from exploding or fading.
    for layer in network.layers:
        layer.momentum, layer.rate = 0.0, 0.0
        if re.fullmatch(r"block\d[b-z]_project_bn", layer.name):
            layer.gamma.assign(0.05 * layer.gamma)  # or 55 random gated blocks are chaotic
    network(pixels.astype("f"), training=True)
    network.save(tmp_path / "network.keras")
    taps = [*(network.get_layer(name).output for name in exits), network.output]
    *maps, last = map(np.asarray, keras.Model(network.input, taps)(pixels.astype("f")))

    options = Options(method="paper", exits=[*exits, "last"], preprocess="none", device="cpu")
    (tmp_path / "model").mkdir()
    with open_job(tmp_path / "network.keras", data, options) as job:
        write_model(tmp_path / "model", make_plan(job))  # it checks the heads on these features
        assert_close(job.features.of(job.named[-1], job.split.pictures), last.mean(axis=(1, 2)))
    model = offramp.load(tmp_path / "model", "cpu")
    assert [stage.exit for stage in model.stages[:-1]] == [f"{name}@96" for name in exits]
    for output, expected in zip(model.every_stage(list(pixels)), maps, strict=False):
        assert_close(output.activation, expected)
