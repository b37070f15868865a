import numpy as np
import pytest

import offramp
import tiny
from offramp.errors import UsageError
from offramp.images.reading import read_image
from offramp_export import export
from offramp_export.backbones.keras_source import training
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, open_job

# isort: split
# The package above chooses Keras's backend and quietens TensorFlow.
import keras
from keras import layers

OPTIONS = {"preprocess": "inception", "fine_tune": True, "precision": "fp32", "alpha": 0.1}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Too narrow to be of much use untrained, and nested, frozen and with a head, as files come."""
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(4, 3, 2, activation="relu", name=name) for name in ("one", "two")]
    base = keras.Sequential([keras.Input((96, 96, 3)), *stack, layers.BatchNormalization()])
    base.trainable = False
    images = keras.Input((96, 96, 3))
    path = tmp_path_factory.mktemp("keras") / "network.keras"
    features = layers.Conv2D(4, 3, activation="relu", name="three")(base(images))
    keras.Model(images, layers.Dense(5)(layers.Flatten()(features))).save(path)
    return path


def test_loss_weights_are_larger_nearer_the_input():
    assert training.loss_weights(3) == pytest.approx([3 / 6, 2 / 6, 1 / 6])


def test_it_learns(network, train, held_out_paths, tmp_path):
    def accuracy(**options):
        options = {**OPTIONS, "method": "paper", "exits": "two@64,three", **options}
        export(network, train, tmp_path / "out", **options)
        model = offramp.load(tmp_path / "out", "cpu")
        *_, last = model.every_stage([read_image(path, None) for path in held_out_paths])
        assert model.stages[0].origin.fine_tuned == options["fine_tune"]
        return np.mean(last.scores.argmax(axis=1) == np.repeat([0, 1, 2], 40))

    assert accuracy(learning_rate=0.01) > accuracy(fine_tune=False) + 0.08


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_thresholds_come_from_images_that_it_never_saw(network, tmp_path, method):
    paths = sorted(tiny.write_pictures(tmp_path / "data", each=12).glob("*/*"))
    rows = [f"{path},{path.parent.name},burst {index // 2}" for index, path in enumerate(paths)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    options = Options(**OPTIONS, method=method, exits="two,three", epochs=1)
    with open_job(network, tmp_path / "list.csv", options) as job:
        choice = make_plan(job).choice
    tuned = set(np.flatnonzero(job.split.tuned_on))
    assert len(tuned) == len(choice.evidence.labels) == 18
    assert {row // 2 for row in tuned}.isdisjoint(choice.rows // 2)


@pytest.mark.parametrize(("damaged", "trained"), [(False, [1, 2, 3]), (True, [1, 2, 1, 2, 3])])
def test_an_interrupted_run_resumes_and_ends_as_an_unbroken_one(
    network, held_out, tmp_path, monkeypatch, damaged, trained
):
    epochs, original = [], training.Tuner._epoch

    def run(cache, stop_at=None):
        def epoch(tuner, step, batch_of, seed):
            if seed[1:] == [1, stop_at]:
                raise KeyboardInterrupt
            epochs.extend(seed[2:] * seed[1])
            return original(tuner, step, batch_of, seed)

        monkeypatch.setattr(training.Tuner, "_epoch", epoch)
        monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path / cache))
        with open_job(network, held_out, Options(**OPTIONS, exits="three", epochs=3)) as job:
            return job.backbones[0].digest

    with pytest.raises(KeyboardInterrupt):
        run("broken", stop_at=3)
    (checkpoint,) = tmp_path.rglob("*checkpoint.npz")
    if damaged:
        checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    resumed = run("broken")
    assert epochs == trained
    assert not list(tmp_path.rglob("*checkpoint.npz"))
    assert resumed == run("unbroken")


def test_it_needs_a_keras_backbone(backbone_file, train, tmp_path):
    with pytest.raises(UsageError, match="trains in Keras"):
        export(backbone_file, train, tmp_path / "out", **OPTIONS)
