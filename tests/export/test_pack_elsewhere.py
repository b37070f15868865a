"""The packed file in other runtimes, on other CPUs and in a browser, with default options."""

import json
import os
import platform
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from PIL import ExifTags, Image

from offramp.format.folder import stage_path
from offramp.format.metadata import known_image
from offramp.images.reading import read_image
from offramp_export.packing import pack

pytestmark = pytest.mark.slow

OLDEST_RUNTIME = "1.17.0"

ARM_CORE = """processor\t: {}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""

# It needs only NumPy and ONNX Runtime.
RUNNER = """
import json, platform, sys
import numpy as np, onnxruntime as ort

arrays, packed, *stages = sys.argv[1:]
known, *images = (image[None] for image in np.load(arrays).values())
session = ort.InferenceSession(packed)
answers = [[each[0].tolist() for each in session.run(None, {"image": image})] for image in images]
known_scores, given = [], {"image": known}
for stage in map(ort.InferenceSession, stages):
    scores, _, *activation = stage.run(None, {v.name: given[v.name] for v in stage.get_inputs()})
    given.update(zip(("earlier_scores", "activation"), (scores, *activation)))
    known_scores.append(scores[0].tolist())
print(json.dumps([platform.machine(), ort.__version__, answers, known_scores]))
"""

DRIVER = """
import { chromium } from "playwright-core";

const [executablePath, address, ...photos] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
const page = await browser.newPage({ viewport: { width: 640, height: 520 } });
const requested = [], shown = [];
page.on("request", request => requested.push(request.url()));
const settled = () => page.locator("output", { hasNotText: /…$/ }).textContent({ timeout: 120e3 });
await page.goto(address);
shown.push(await settled());
for (const photo of photos) {
  await page.setInputFiles("input", photo);
  shown.push(await settled());
}
await page.screenshot({ path: "page.png" });
const size = await page.locator("canvas").evaluate(canvas => [canvas.width, canvas.height]);
await browser.close();
console.log(JSON.stringify([shown, requested, size]));
"""


@pytest.fixture(scope="module")
def packed(model, tmp_path_factory):
    return pack(model.folder, tmp_path_factory.mktemp("packed") / "model.onnx")


@pytest.fixture(scope="module")
def images(model, held_out_paths):
    """A clear case for each exit, and two that need resizing.

    Other kernels may round an INT8 activation the other way, which settles a near tie.
    """
    candidates = [read_image(path, model.recipe.size) for path in held_out_paths]
    clearance = np.full(len(candidates), np.inf)
    exits = np.array([model.predict(image).exit for image in candidates])
    for stage, output in zip(model.stages, model.every_stage(candidates), strict=True):
        gap = np.abs(output.confidence - (stage.threshold or 0))
        clearance = np.where(exits >= stage.stage, np.minimum(clearance, gap), clearance)
    chosen = [candidates[np.argmax(clearance * (exits == stage.stage))] for stage in model.stages]
    return chosen + [
        np.asarray(Image.fromarray(chosen[0]).resize(size)) for size in [(640, 480), (90, 130)]
    ]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.check_output(command, text=True, env=environment, **options)


@pytest.fixture
def check_in(model, packed, images, tmp_path):
    """Check the file and the stages under another Python. Return its machine and runtime."""

    def check(*python):
        np.savez(tmp_path / "images.npz", known_image(model.recipe.size), *images)
        stages = [stage_path(model.folder, stage.stage) for stage in model.stages]
        printed = run(*python, "-c", RUNNER, tmp_path / "images.npz", packed, *stages)
        machine, version, answers, known_scores = json.loads(printed)
        for image, (label, probabilities, exit) in zip(images, answers, strict=True):
            expected = model.predict(image)
            assert (model.classes[label], exit) == (expected.label, expected.exit)
            assert probabilities[label] == pytest.approx(expected.probability, abs=0.05)
        assert {exit for _, _, exit in answers} == {stage.stage for stage in model.stages}
        for stage, scores in zip(model.stages, known_scores, strict=True):
            error = np.sqrt(np.mean(np.subtract(scores, stage.known_scores) ** 2))
            share = error / stage.known_tolerance
            print(
                f"{machine}, {version}: stage {stage.stage} is off by {share:.3f} of its tolerance"
            )
            assert share <= 1
        return machine, version

    return check


def test_the_oldest_runtime(check_in, tmp_path):
    """It has no wheel for a later Python than 3.12."""
    run(
        tool("micromamba"), "create", "-qy", "-p", tmp_path / "old",
        "-c", "conda-forge", "python=3.12", "pip",
    )  # fmt: skip
    python = tmp_path / "old/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", f"onnxruntime=={OLDEST_RUNTIME}", "numpy<2")
    assert check_in(python)[1] == OLDEST_RUNTIME


def test_a_cpu_without_vnni(check_in):
    if platform.machine() != "x86_64":
        pytest.skip("this Python is not an x86-64 program")
    check_in(tool("qemu-x86_64"), "-cpu", "Haswell", sys.executable)


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    """The arguments with which QEMU starts a Python that has ONNX Runtime."""
    tool("qemu-aarch64")
    root = tmp_path_factory.mktemp("arm")
    system, site = root / "system", root / "site"
    run(
        tool("micromamba"), "create", "-qy", "-p", system, "--platform", "linux-aarch64",
        "-c", "conda-forge", "python=3.14", "sysroot_linux-aarch64=2.28", "libstdcxx",
    )  # fmt: skip
    run(sys.executable, "-m", "venv", root / "installer")
    run(
        root / "installer/bin/pip", "install", "--target", site, "--no-deps", "--no-compile",
        "--platform", "manylinux_2_28_aarch64", "--python-version", "3.14", "onnxruntime", "numpy",
    )  # fmt: skip
    # QEMU looks for files here first. ONNX Runtime crashes on an x86 host's list of processors.
    sysroot = system / "aarch64-conda-linux-gnu/sysroot"
    (sysroot / "proc").mkdir()
    (sysroot / "proc/cpuinfo").write_text("".join(map(ARM_CORE.format, range(os.cpu_count()))))
    return (
        "-L", sysroot,
        "-E", f"LD_LIBRARY_PATH={system / 'lib'}", "-E", f"PYTHONPATH={site}",
        system / "bin/python3.14",
    )  # fmt: skip


@pytest.mark.parametrize("cpu", ["cortex-a72", "neoverse-n1"])  # without and with dot products
def test_64_bit_arm(check_in, arm_python, cpu):
    assert check_in(tool("qemu-aarch64"), "-cpu", cpu, *arm_python)[0] == "aarch64"


def test_the_example_page(model, packed, images, tmp_path, pytestconfig):
    browser, npm, node = tool("chromium"), tool("npm"), tool("node")
    for name in ("index.html", "package.json"):
        shutil.copy(pytestconfig.rootpath / "examples/browser" / name, tmp_path)
    shutil.copy(packed, tmp_path / "model.onnx")
    run(npm, "install", "--ignore-scripts", "playwright-core", cwd=tmp_path)
    (tmp_path / "driver.mjs").write_text(DRIVER)

    (tmp_path / "broken.png").write_text("not a picture")
    photos = [tmp_path / f"{number}.png" for number in range(len(images))]
    for image, photo in zip(images, photos, strict=True):
        Image.fromarray(image).save(photo)
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    photos.append(tmp_path / "sideways.jpg")
    Image.fromarray(np.rot90(images[-2])).save(photos[-1], exif=sideways, quality=100)

    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        printed = run(node, "driver.mjs", browser, address, "broken.png", *photos, cwd=tmp_path)
        server.shutdown()

    (ready, refusal, *answers), requested, last_size = json.loads(printed)
    assert last_size == [640, 480]  # upright again
    assert ready == "Ready."
    assert refusal.startswith("Cannot classify broken.png")
    assert all(url.startswith(address) for url in requested)
    for photo, answer in zip(photos, answers, strict=True):
        expected = model.predict(photo)
        label, percent, exit = answer.replace("%, at exit ", ": ").split(": ")
        assert (label, int(exit)) == (expected.label, expected.exit)
        assert int(percent) == pytest.approx(100 * expected.probability, abs=5)
