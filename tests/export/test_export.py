import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from sklearn.svm import LinearSVC

import offramp
import tiny
from offramp.errors import DataError, DiskError, ModelError, UsageError
from offramp.images.reading import read_image
from offramp_calibrate.classifiers import HEADS
from offramp_calibrate.heads import Trainer
from offramp_calibrate.record import Record
from offramp_calibrate.samples import Picture
from offramp_export import export
from offramp_export.cache import Cache, open_cache
from offramp_export.lanes.passes import run_pass
from offramp_export.lanes.tables import FeatureTable
from offramp_export.plan.split import Split
from offramp_export.write import stages
from offramp_export.write.heads import head_graph


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_pictures(tmp_path_factory.mktemp("few"), each=10, seed=2)


@pytest.fixture
def run(backbone_file, tmp_path):
    def run(data, backbone=backbone_file, **options):
        export(
            backbone,
            data,
            tmp_path / "out",
            **{"preprocess": "inception", "device": "cpu", **options},
        )
        return offramp.load(tmp_path / "out", "cpu")

    return run


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """How many images each pass through the backbone took, with a cache that starts empty."""
    counts = []
    monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path / "cache"))
    for module in ("features", "networks"):
        monkeypatch.setattr(
            f"offramp_export.lanes.{module}.run_pass",
            lambda *given: counts.append(len(given[1])) or run_pass(*given),
        )
    return counts


def accuracy(model, paths):
    return np.mean(
        [p.label == f.parent.name for p, f in zip(model.predict_many(paths), paths, strict=True)]
    )


def test_without_exits_it_plans_and_keeps_the_promise(run, train, held_out_paths, tmp_path):
    model = run(train, alpha=0.05, min_size=32)
    reference = model.stages[0].origin.reference.split()[0]
    ours = accuracy(model, held_out_paths)
    assert model.stages[0].estimated_loss <= model.stages[0].loss_bound <= 0.05
    assert sum(stage.share for stage in model.stages) == pytest.approx(1)
    assert ours >= accuracy(run(train, exits=reference, precision="fp32"), held_out_paths) - 0.05


def test_exits_are_never_smaller_than_the_least_size(run, train):
    assert all(stage.exit.endswith("@96") for stage in run(train, alpha=0.05, min_size=80).stages)


def test_too_few_images_give_one_exit_and_advice(cli, backbone_file, few, tmp_path):
    status, output, messages = cli(
        "export",
        "--backbone",
        backbone_file,
        "--data",
        few,
        "--out",
        tmp_path / "m",
        "--preprocess",
        "unit",
    )
    (stage,) = offramp.load(tmp_path / "m").stages
    assert (status, stage.origin.reference) == (0, f"{stage.exit} (fp32)")
    assert "No image can leave early" in messages
    assert "Bound on the loss: 0.00 points" in output
    assert stage.exit in output
    assert "Speed-up" in output


def test_unlabelled_images_open_exits(run, few, train):
    options = {"exits": "stem@48,last", "precision": "fp32", "alpha": 0.03}
    assert run(few, **options).stages[0].threshold is None
    assert run(few, unlabelled=train, **options).stages[0].threshold is not None


def test_large_sets_are_screened_on_a_sample_and_settled_on_all(run, train, monkeypatch):
    monkeypatch.setattr("offramp_export.plan.screening._SCREENING_IMAGES", 150)
    model = run(train, alpha=0.05)
    assert len(Record.load(model.folder, model.stages[0]).evidence.labels) == 300


def test_screening_keeps_small_classes_whole():
    labels = np.repeat([0, 1, 2, -1], [1000, 20, 500, 700])
    sample = Split.unrelated(
        [Picture(Path(), b"%d" % x, b"", b"", False, ()) for x in range(len(labels))], labels
    ).sample(220, 0)
    assert np.bincount(sample.labels + 1).tolist() == [220, 100, 20, 100]


@pytest.mark.parametrize("head", HEADS)
def test_two_classes_with_awkward_names(run, tmp_path, head):
    names = ["007", "café au lait"]
    data = tiny.write_pictures(tmp_path / "data", each=60, names=names)
    model = run(data, exits="stem@48,block1@48", head=head, alpha=0.1, precision="fp32")
    test = tiny.write_pictures(tmp_path / "test", each=150, seed=1, names=names)
    assert list(model.classes) == names
    measured = accuracy(model, sorted(test.glob("*/*")))
    assert measured == pytest.approx(model.stages[0].estimated_accuracy, abs=0.2)
    # So shallow, the stripes are a faint direction that only a linear head picks out.
    assert measured > 0.8 or head in ("rbf-svm", "random-forest", "knn")


def test_paper_method_is_fig_1(run, backbone_file, train, held_out_paths):
    """Fig. 1 again, with nothing of ours but the split and the feature scaling."""
    model = run(train, method="paper", exits="stem,down,last", alpha=0.1)
    network = onnx.load(backbone_file)
    network.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("stem", "down"))
    session = onnxruntime.InferenceSession(network.SerializeToString())

    def pooled(paths):
        pixels = np.stack([read_image(path, None) for path in paths]).transpose(0, 3, 1, 2)
        maps = session.run(["stem", "down", "block3"], {"input": pixels.astype("f") / 127.5 - 1})
        return [each.mean(axis=(2, 3)) for each in maps]

    labels = np.repeat([0, 1, 2], 100)
    trainer = Trainer(labels, np.arange(300), 3, balanced=False)
    fits = trainer.folds(2) == 0
    outputs = model.every_stage([read_image(path, None) for path in held_out_paths])
    exits = zip(
        model.stages,
        pooled(sorted(train.glob("*/*"))),
        pooled(held_out_paths),
        outputs,
        strict=True,
    )
    for stage, features, test, output in exits:

        def scores(rows, on, features=features):
            scale = trainer.fit(features, "ls-svm", 1, rows).scaling.apply
            return LinearSVC().fit(scale(features[rows]), labels[rows]).decision_function(scale(on))

        wrong = np.where(np.eye(3)[labels[~fits]], -np.inf, scores(fits, features[~fits])).max(
            axis=1
        )
        if stage.stage < 3:
            assert stage.threshold == pytest.approx(np.sort(wrong)[-5 * stage.stage], abs=0.02)
        np.testing.assert_allclose(output.scores, scores(slice(None), test), atol=0.03)
        np.testing.assert_array_equal(output.confidence, output.scores.max(axis=1))
    assert {(s.precision, s.rule, s.blends) for s in model.stages} == {
        ("fp32", "benjamini-hochberg", False)
    }


def test_weights_are_stored_once_for_all_sizes(model_folder):
    def places(number):
        stage = onnx.load(model_folder / f"stage_{number}.onnx", load_external_data=False)
        return {
            entry.value
            for tensor in stage.graph.initializer
            for entry in tensor.external_data
            if entry.key == "offset" and tensor.data_type == onnx.TensorProto.INT8
        }

    assert places(2)
    assert places(2) < places(3)


def test_no_pass_is_repeated_and_changes_are_noticed(run, few, passes, tmp_path):
    data = shutil.copytree(few, tmp_path / "data")
    tiny.write_pictures(data, each=7, seed=3)
    options = {"exits": "stem@48,last", "precision": "int8"}
    aside = (data / "vertical").rename(tmp_path / "vertical")
    run(data, **options)
    assert sorted(passes) == [32, *[34] * 5]  # ranges; upright, turned, the reference, two sizes

    passes.clear()
    run(data, head="linear-svm", **options)
    assert passes == []
    aside.rename(data / "vertical")
    run(data, **options)
    assert passes == [17] * 5

    passes.clear()
    changed = next(data.glob("vertical/*"))
    Image.open(changed).rotate(180).save(changed)
    run(data, **options)
    assert passes == [1] * 5

    passes.clear()
    other = tiny.Net(seed=1)
    run(data, other.save(tiny.resnet(other), tmp_path / "tiny.onnx"), **options)
    assert sorted(passes) == [32, *[51] * 5]


def test_an_interrupted_export_resumes(run, few, passes, monkeypatch):
    def add(table, *arguments):
        if table.known():
            raise KeyboardInterrupt
        original(table, *arguments)

    original = FeatureTable.add
    monkeypatch.setattr("offramp_export.lanes.features._SHARD_IMAGES", 20)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FeatureTable, "add", add)
        run(few, exits="last")
    run(few, exits="last")
    assert passes == [30, 10, *[30] * 4]  # then turned copies, the exit, and INT8's ranges and exit


def test_the_cache_is_trimmed_oldest_first_once_nobody_uses_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path))
    monkeypatch.setenv("OFFRAMP_CACHE_GB", "2.5e-6")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "mine.jpg").write_bytes(bytes(9000))
    with open_cache():
        with open_cache() as cache:
            files = [cache.entry(number).folder / "features" for number in range(4)]
            for age, file in enumerate(files):
                file.write_bytes(bytes(1000))
                os.utime(file.parent, (1000 - age, 1000 - age))
        assert all(file.exists() for file in files)
    assert [file.exists() for file in files] == [True, True, False, False]
    assert (tmp_path / "photos" / "mine.jpg").exists()


@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
def test_cached_features_keep_their_precision(tmp_path, magnitude):
    folder = Cache(tmp_path).entry("exit")
    table, features = (
        FeatureTable(folder),
        np.random.default_rng(0).uniform(1, 2, (3, 8)) * magnitude,
    )
    table.add([b"a", b"b", b"c"], features.astype(np.float32))
    np.testing.assert_allclose(table.read([b"c", b"a"]), features[[2, 0]], rtol=1e-3)


def test_unreadable_images_are_named_and_shift_no_label(run, few, tmp_path, caplog):
    data = shutil.copytree(few, tmp_path / "data")
    clean = run(data, exits="last").stages[0].known_scores
    (data / "diagonal" / "0_empty.jpg").write_bytes(b"")
    shutil.copy(next(data.glob("horizontal/*")), data / "horizontal" / "copy.bmp")
    assert run(data, exits="last").stages[0].known_scores == pytest.approx(clean, abs=1e-4)
    assert "0_empty.jpg" in caplog.text
    assert "1 unreadable of 32" in caplog.text


def test_nearly_identical_images_from_a_fixed_camera(run, tmp_path):
    random = np.random.default_rng(0)
    scene = random.integers(60, 200, (96, 96, 3))
    for number in range(60):
        frame = scene + random.integers(-1, 2, scene.shape)
        frame[40:43, 40:43] *= number % 2
        (tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame.astype(np.uint8)).save(
            tmp_path / "data" / str(number % 2) / f"{number}.png"
        )
    model = run(tmp_path / "data", method="paper", exits="stem,last")
    assert accuracy(model, sorted(tmp_path.glob("data/*/*"))) == 1


def test_one_video_a_class_cannot_be_tested(run, few, tmp_path):
    rows = [f"{path},{path.parent.name},{path.parent.name}" for path in few.glob("*/*")]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    with pytest.raises(DataError, match="two sources"):
        run(tmp_path / "list.csv")


def test_a_full_disk_leaves_the_earlier_model_and_the_next_run_works(
    run, few, tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = run(few, exits="stem").stages
    with monkeypatch.context() as patch, pytest.raises(DiskError, match=r"out: No space.*--out"):
        patch.setattr(Record, "save", full)
        run(few, exits="last")
    assert offramp.load(tmp_path / "out").stages == first
    assert run(few, exits="last").stages[0].exit == "block3@96"


def test_killed_while_writing_it_leaves_the_earlier_model(run, backbone_file, few, tmp_path):
    program = (
        "import os, sys, offramp_export as e; e.write.folder.write_stage = lambda *_: os._exit(9);"
        "e.export(*sys.argv[1:], exits='last', preprocess='inception')"
    )
    first = run(few, exits="stem").stages
    killed = subprocess.run([sys.executable, "-c", program, backbone_file, few, tmp_path / "out"])
    assert (killed.returncode, offramp.load(tmp_path / "out").stages) == (9, first)
    assert run(few, exits="last").stages[0].exit == "block3@96"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("options", [{}, {"method": "paper", "rule": "harms"}])
def test_rows_of_one_group_are_left_out_together(run, few, tmp_path, options):
    rows = [
        f"{path},{path.parent.name},patient {i // 5}"
        for i, path in enumerate(sorted(few.glob("*/*")))
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    model = run(tmp_path / "list.csv", exits="last", **options)
    groups = Record.load(model.folder, model.stages[0]).evidence.groups.reshape(-1, 5)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == (3 if options else 6)  # the paper tests on half


@pytest.mark.parametrize("name", ["{photo}_bmp.rf.{turn:032x}.png", "{turn}{photo}.png"])
def test_turned_copies_count_as_one_photo(run, tmp_path, name):
    random = np.random.default_rng(0)
    for photo in range(120):
        folder = tmp_path / "data" / str(photo % 2)
        folder.mkdir(parents=True, exist_ok=True)
        colours = random.uniform(60, 190, 3) + random.normal(size=(8, 8, 3)) @ random.normal(
            0, 25, (3, 3)
        )
        cells = Image.fromarray(colours.clip(0, 255).astype(np.uint8)).resize((96, 96))
        for turn in range(3):
            cells.rotate(90 * turn).save(folder / name.format(photo=f"{photo:03}", turn=turn))
    model = run(tmp_path / "data", exits="stem,last", alpha=0.1, precision="fp32")
    evidence = Record.load(model.folder, model.stages[0]).evidence
    assert 100 < len(set(evidence.groups)) <= 120
    assert not evidence.forgiving.any()
    assert "unaltered photos" in model.stages[0].advice


def test_plain_photos_are_not_taken_for_altered_copies(model):
    assert Record.load(model.folder, model.stages[0]).evidence.forgiving.all()


@pytest.mark.parametrize("kind", ["file", "folder", "look-alike"])
def test_out_never_replaces_what_is_not_a_model(run, few, tmp_path, kind):
    out = tmp_path / "out"
    precious = {"file": out, "folder": out / "thesis.tex", "look-alike": out / "stage_1.onnx"}[kind]
    precious.parent.mkdir(exist_ok=True)
    precious.write_text("precious")
    with pytest.raises(UsageError, match="not an Offramp model"):
        run(few)
    assert precious.read_text() == "precious"


def test_a_wrong_graph_is_not_published_and_a_shorter_plan_leaves_no_stage(
    run, few, tmp_path, monkeypatch
):
    def negated(head):
        return lambda graph, features: graph.op("Neg", head_graph(head)(graph, features))

    first = run(few, exits="stem,last").stages
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="does not reproduce"):
        patch.setattr(stages, "head_graph", negated)
        run(few, exits="last")
    assert offramp.load(tmp_path / "out").stages == first
    run(few, exits="last")
    assert [path.name for path in (tmp_path / "out").glob("stage_*")] == ["stage_1.onnx"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"preprocess": None}, "--preprocess"),
        ({"alpha": 1}, "alpha"),
        ({"head": "oracle"}, "ls-svm"),
        ({"input_size": "big"}, "HEIGHTxWIDTH"),
        ({"exits": "last,stem"}, "shallow to deep"),
        ({"classes": "names.txt"}, "--keep-head"),
    ],
)
def test_wrong_options_name_the_remedy(run, few, options, says):
    with pytest.raises(UsageError, match=says):
        run(few, **options)
