import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import PIL
import pytest
from msgspec.structs import replace
from PIL import Image

import offramp
import tiny
from offramp.errors import ModelError
from offramp.format.folder import read_folder, stage_path
from offramp.format.metadata import Recipe, known_image
from offramp.format.stage_files import read_stage, write_stage
from offramp.images.framing import Framing
from offramp.images.reading import read_image
from offramp_calibrate.forecast import Forecast
from offramp_export import export, packing
from offramp_export.graph.building import Builder, input_value
from offramp_export.packing import pack
from offramp_export.write.resizing import fit_image

OPEN, CLOSED = -1e9, None


@pytest.fixture(scope="module")
def packed(model_folder, tmp_path_factory):
    return pack(model_folder, tmp_path_factory.mktemp("packed") / "model.onnx")


@pytest.fixture(scope="module")
def images(held_out_paths):
    return [read_image(path, None) for path in held_out_paths]


def restamp(folder, **columns):
    """Change the stages' metadata. Each keyword gives a field's value for every stage."""
    for number, values in enumerate(zip(*columns.values(), strict=True), 1):
        graph, info = read_stage(stage_path(folder, number))
        changes = dict(zip(columns, values, strict=True))
        write_stage(stage_path(folder, number), graph, replace(info, **changes))


def assert_answers_as_chain(path, folder, images, tolerance=1e-4):
    """Return the exits that were taken."""
    session, model = onnxruntime.InferenceSession(path), offramp.load(folder, device="cpu")
    exits = set()
    for image in images:
        label, probabilities, exit = session.run(None, {"image": image[np.newaxis]})
        expected = model.predict(image, top_k=len(model.classes))
        assert (model.classes[label.item()], exit.item()) == (expected.label, expected.exit)
        by_class = dict(zip(model.classes, probabilities[0], strict=True))
        assert by_class == pytest.approx(dict(expected.top_k), abs=tolerance)
        exits.add(exit.item())
    return exits


def kernels_run(path, image, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, {"image": image[np.newaxis]})
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    return [event["args"] for event in events if event["name"].endswith("_kernel_time")]


def convolutions_in(path):
    return sum(node.op_type == "Conv" for node in onnx.load(path).graph.node)


def test_every_exit_answers_as_in_the_chain(packed, model_folder, images):
    assert assert_answers_as_chain(packed, model_folder, images) == {1, 2, 3}


def test_the_file_is_standard_onnx_with_the_promised_interface(packed):
    onnx.checker.check_model(packed, full_check=True)
    model = onnx.load(packed)
    assert model.ir_version == 8
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
    session = onnxruntime.InferenceSession(packed.read_bytes())  # so with no file beside it
    assert [(v.name, v.type, v.shape) for v in session.get_inputs() + session.get_outputs()] == [
        ("image", "tensor(uint8)", [1, "height", "width", 3]),
        ("label", "tensor(int64)", [1]),
        ("probabilities", "tensor(float)", [1, 3]),
        ("exit", "tensor(int64)", [1]),
    ]


def test_class_names_are_a_json_list(model_copy, tmp_path):
    names = ("café", 'a "b", [c]', "10")
    restamp(model_copy, classes=[names] * 3)
    session = onnxruntime.InferenceSession(pack(model_copy, tmp_path / "packed.onnx"))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(names)


@pytest.mark.parametrize("exit", [1, 2, 3])
def test_only_stages_up_to_the_exit_run_and_in_integers(packed, model, images, tmp_path, exit):
    image = next(image for image in images if model.predict(image).exit == exit)
    kernels = kernels_run(packed, image, tmp_path)
    convolutions = [kernel for kernel in kernels if "Conv" in kernel["op_name"]]
    needed = sum(convolutions_in(stage_path(model.folder, n)) for n in range(1, exit + 1))
    assert [kernel["op_name"] for kernel in convolutions] == ["QLinearConv"] * needed


def test_only_an_image_of_another_size_is_resized(packed, tmp_path):
    def resizes(size):
        kernels = kernels_run(packed, known_image(size), tmp_path)
        results = [each["output_type_shape"] for each in kernels if each["op_name"] == "Scan"]
        strips = (shape["uint8"] for (shape,) in results)
        return [[np.prod(rows), row_bytes / 3] for *rows, row_bytes in strips]

    assert resizes((96, 96)) == []
    assert resizes((95, 97)) == [[96, 97], [96, 96]]  # the height, and then the width


@pytest.mark.parametrize(
    ("thresholds", "exit"),
    [
        ((OPEN, OPEN, CLOSED), 1),
        ((OPEN, CLOSED, CLOSED), 1),  # the first stage's activation is then of no use
        ((CLOSED, OPEN, CLOSED), 2),
        ((CLOSED, CLOSED, CLOSED), 3),
    ],
)
def test_closed_exits_let_no_image_leave(model_copy, images, tmp_path, thresholds, exit):
    restamp(model_copy, threshold=thresholds, temperature=(0.5, 2, 0.05))
    path = pack(model_copy, tmp_path / "packed.onnx")
    assert assert_answers_as_chain(path, model_copy, images[::20]) == {exit}


@pytest.mark.parametrize(("below", "exit"), [(0, 2), (1e-12, 1)])
def test_a_confidence_must_exceed_the_threshold(model, model_copy, images, tmp_path, below, exit):
    confidence = next(model.every_stage(images[:1])).confidence.item()
    restamp(model_copy, threshold=(confidence - below, OPEN, CLOSED))
    path = pack(model_copy, tmp_path / "packed.onnx")
    assert assert_answers_as_chain(path, model_copy, images[:1]) == {exit}


def export_with_even_shares(backbone, train, folder, images, **options):
    export(backbone, train, folder, preprocess="inception", alpha=0.5, device="cpu", **options)
    outputs = offramp.load(folder, device="cpu").every_stage(images)
    middles = [float(np.sort(each.confidence)[len(images) // 2 :][:2].mean()) for each in outputs]
    restamp(folder, threshold=middles)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_pictures(tmp_path_factory.mktemp("few"), each=10)


@pytest.mark.parametrize(
    ("precision", "exits", "blends"),
    [
        ("fp32", "block2@48,block1,last", [False, True, True]),
        ("fp16", "stem,last", [False, False]),
        ("fp32", "last", [False]),
    ],
)
def test_float_plans(backbone_file, few, images, tmp_path, monkeypatch, precision, exits, blends):
    monkeypatch.setattr(Forecast, "blends", lambda *_: [0.5 * each for each in blends])
    folder, sample = tmp_path / "model", images[::4]
    export_with_even_shares(backbone_file, few, folder, sample, exits=exits, precision=precision)
    path = pack(folder, tmp_path / "packed.onnx")
    taken = assert_answers_as_chain(path, folder, sample, 1e-4 if precision == "fp32" else 0.02)
    assert taken == set(range(1, len(blends) + 1))
    assert [stage.blends for stage in read_folder(folder).stages] == blends


def test_weights_that_sizes_share_are_stored_once(packed, model):
    def largest_weights(number):
        graph = onnx.load(stage_path(model.folder, number)).graph
        return {weight.raw_data for weight in graph.initializer if len(weight.raw_data) > 2000}

    shared = largest_weights(2) & largest_weights(3)
    assert len(shared) == 3  # block1's two convolutions, and down's
    assert [packed.read_bytes().count(content) for content in shared] == [1, 1, 1]


def test_onnx_runtime_finds_every_weight_beside_its_convolution(packed, tmp_path):
    """That is what lets it rearrange them once, when the file is opened."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "opened.onnx"), 3
    onnxruntime.InferenceSession(packed, options)
    main = onnx.load(options.optimized_model_filepath).graph
    branches = [each.g for node in main.node for each in node.attribute if each.HasField("g")]
    found = [
        node.input[3] in {weight.name for weight in graph.initializer}
        for graph in (main, *branches)
        for node in graph.node
        if node.op_type == "QLinearConv"
    ]
    assert found == [True] * 12


def fitted(image, size, fit, **more):
    graph, given = Builder(), input_value("image", np.uint8, [1, "h", "w", 3])
    pixels = fit_image(graph, given, Recipe(*size, mean=(0,), std=(1,), fit=fit, **more))
    model = ir.to_proto(graph.model([given], [pixels]))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"image": image[np.newaxis]})[0][0]


def noise(size):
    return np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8)


WHOLE_MARGINS = [(48, 64), (96, 128), (48, 100), (100, 64), (12, 32), (120, 80), (300, 900)]
ODD_SIZES = [(1, 1), (1, 500), (500, 1), (47, 64), (301, 203), (30, 17), (25, 128)]


@pytest.mark.parametrize(
    ("fit", "sizes"),
    [
        ("squash", WHOLE_MARGINS + ODD_SIZES),
        ("pad", WHOLE_MARGINS + ODD_SIZES),
        ("crop", WHOLE_MARGINS),
    ],
)
def test_resizing_is_within_a_grey_level_of_the_runtimes(fit, sizes):
    inside = np.s_[6:-6, 6:-6] if fit == "crop" else np.s_[:]  # Pillow also reads past the margin
    for size in sizes:
        ours, theirs = fitted(noise(size), (48, 64), fit), read_image(noise(size), (48, 64), fit)
        assert ours.shape == (48, 64, 3)
        assert np.abs(ours.astype(int) - theirs)[inside].max() <= 1, size


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "fast"])
@pytest.mark.parametrize("size", [(700, 900), (3, 30_000), (30_000, 3), (20, 30), (45, 61)])
def test_every_filter_takes_any_size_to_one_that_fills_no_whole_block(size, interpolation):
    image = np.asarray(Image.fromarray(noise((9, 9))).resize(size[::-1])) // 2 + noise(size) // 2
    ours = fitted(image, (45, 61), "squash", interpolation=interpolation)
    theirs = read_image(image, (45, 61), Framing(interpolation=interpolation))
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("interpolation", ["bicubic", "fast"])
@pytest.mark.parametrize("fit", ["squash", "crop", "pad"])
@pytest.mark.parametrize("size", [(0, 5), (5, 0), (0, 0)])
def test_an_empty_image_gets_no_answer(size, fit, interpolation):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        fitted(noise(size), (48, 64), fit, interpolation=interpolation)


@pytest.mark.parametrize("size", [(96, 128), (24, 32)])
def test_halves_are_rounded_up_as_in_pillow(size):
    ours = fitted(noise(size), (48, 64), "squash", interpolation="bilinear")
    theirs = read_image(noise(size), (48, 64), Framing(interpolation="bilinear"))
    np.testing.assert_array_equal(ours, theirs)


def test_a_sharp_edge_does_not_wrap_round():
    image = np.zeros((20, 20, 3), np.uint8)
    image[10:, 10:] = 255
    ours = fitted(image, (48, 64), "squash")
    assert np.abs(ours.astype(int) - read_image(image, (48, 64))).max() <= 1


@pytest.mark.skipif(int(PIL.__version__.split(".")[0]) < 13, reason="it may use another order")
@pytest.mark.parametrize("size", [(68, 74), (69, 74), (49, 20), (47, 20), (200, 64), (60, 200)])
def test_the_axes_are_resized_in_pillows_order(size):
    same = fitted(noise(size), (48, 64), "squash") == read_image(noise(size), (48, 64))
    assert same.mean() > 0.99


@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((301, 203), np.s_[74:227]),  # 152.25 rows are wanted
        ((47, 64), np.s_[:]),
        ((1, 500), np.s_[:, 249:251]),
        ((1, 1), np.s_[:]),
    ],
)
def test_a_crop_keeps_the_centre_and_whole_pixels(size, window):
    expected = read_image(noise(size)[window], (48, 64))
    assert np.abs(fitted(noise(size), (48, 64), "crop").astype(int) - expected).max() <= 1


@pytest.mark.parametrize("fit", ["squash", "crop", "pad"])
def test_the_models_own_fit_is_packed(model, model_copy, images, tmp_path, fit):
    restamp(model_copy, preprocessing=[replace(model.recipe, fit=fit)] * 3)
    path = pack(model_copy, tmp_path / "packed.onnx")
    wide = [np.asarray(Image.fromarray(image).resize((288, 192))) for image in images[::15]]
    assert_answers_as_chain(path, model_copy, wide, tolerance=0.02)


def test_the_command_replaces_its_own_output(cli, model_folder, packed, tmp_path):
    out = tmp_path / "new" / "packed.onnx"
    for _ in range(2):
        result = cli("pack", model_folder, "--out", out)
        assert result == (0, "", f"Wrote {out} (0.1 MB).\n")
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == packed.read_bytes()


def test_nothing_else_is_overwritten(cli, model_copy, backbone_file, tmp_path):
    (tmp_path / "backbone.onnx").write_bytes(backbone_file.read_bytes())
    (tmp_path / "link.onnx").symlink_to("backbone.onnx")
    (tmp_path / "notes.txt").write_text("mine")
    targets = [*tmp_path.iterdir(), *model_copy.iterdir()]
    before = [path.read_bytes() for path in targets if path.is_file()]
    for target in targets:
        status, _, message = cli("pack", model_copy, "--out", target)
        assert status == 2
        assert "is not a packed Offramp model, so it is left alone" in message
    assert [path.read_bytes() for path in targets if path.is_file()] == before


def test_a_damaged_model_is_not_packed(cli, model_copy, tmp_path):
    (model_copy / "weights.bin").write_bytes(b"short")
    status, _, message = cli("pack", model_copy, "--out", tmp_path / "packed.onnx")
    assert status == 1
    assert "weights.bin is cut short" in message
    assert not (tmp_path / "packed.onnx").exists()


def test_a_file_that_is_wrong_at_a_deep_exit_is_not_published(
    model_folder, packed, tmp_path, monkeypatch
):
    def with_last_scores_negated(graphs, stages):
        graphs[-1].graph.outputs[0].producer().op_type = "Neg"
        return packed_graph(graphs, stages)

    packed_graph = packing.packed_graph
    monkeypatch.setattr(packing, "packed_graph", with_last_scores_negated)
    out = tmp_path / "packed.onnx"
    out.write_bytes(packed.read_bytes())
    with pytest.raises(ModelError, match="answers differently at exit 3"):
        pack(model_folder, out)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == packed.read_bytes()


def test_the_manuals_example_runs(packed, model, held_out_paths, tmp_path, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/packing.md").read_text()
    example = manual.split("```python\n")[1].split("```")[0]
    (tmp_path / "model.onnx").symlink_to(packed)
    (tmp_path / "photo.jpg").symlink_to(held_out_paths[0])
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    label, probability, exit = printed.split()
    expected = model.predict(held_out_paths[0])
    assert (label, int(exit)) == (expected.label, expected.exit)
    assert float(probability) == pytest.approx(expected.probability, abs=1e-4)


@pytest.mark.parametrize("size", [(68, 74), (49, 20), (200, 64), (60, 200), (48, 100)])
def test_the_fast_filter_is_packed_too(size):
    ours = fitted(noise(size), (48, 64), "squash", interpolation="fast")
    assert np.mean(ours == read_image(noise(size), (48, 64), Framing(interpolation="fast"))) > 0.98
