import json
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

import tiny
from imagined import timed_by_work
from offramp.devices.profiles import read_profile, write_profile
from offramp.errors import DataError, UsageError
from offramp_export import export
from offramp_export.backbones.sources import load_backbone
from offramp_export.lanes.naming import parse_exits
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.plan.costs import cost_of
from offramp_export.write.kit import write_kit

WITHOUT_THE_EXPORTER = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "sklearn", "scipy", "offramp_export"]))
import offramp.devices.timing, offramp.cli
offramp.devices.timing._MOST_ROUNDS = 5
offramp.cli.main()
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory, backbone_file):
    folder = tmp_path_factory.mktemp("kit") / "kit"
    write_kit([load_backbone(backbone_file)], folder)
    return folder


@pytest.fixture(scope="module")
def profile(kit):
    path = kit.parent / "pi.json"
    command = ["profile", kit, "--out", path, "--device", "cpu", "--threads", "1"]
    subprocess.run([sys.executable, "-c", WITHOUT_THE_EXPORTER, *command], check=True)
    return path


def imagined(path, out, whole_time):
    write_profile(out, replace(timed_by_work(read_profile(path), whole_time), machine="Pi"))
    return out


def test_the_runtime_alone_writes_a_small_profile(profile):
    read = read_profile(profile)
    assert {(min(lane.size), lane.precision) for lane in read.lanes} == {
        (side, precision) for side in (32, 64, 96) for precision in ("fp32", "int8")
    }
    assert all(part.milliseconds > 0 for lane in read.lanes for part in lane.parts)
    assert (read.threads, read.batch_size) == (1, 1)
    assert profile.stat().st_size < 20_000


@pytest.mark.parametrize("fast", ["int8", "fp32"])
def test_the_plan_follows_the_profile(profile, backbone_file, train, tmp_path, fast):
    path = imagined(
        profile, tmp_path / "p.json", lambda x: x.size[0] * (1 + 9 * (x.precision != fast))
    )
    options = {"alpha": 0.15, "preprocess": "inception", "profile": path}
    stages = export(backbone_file, train, tmp_path / "out", **options)
    assert stages[0].precision == fast
    assert stages[0].origin.profile == "Pi, cpu, 1 threads, batch 1"


def test_an_exit_that_was_not_timed_lies_between_those_that_were(
    profile, backbone_file, train, tmp_path
):
    path = imagined(profile, tmp_path / "p.json", lambda lane: lane.size[0] ** 2)
    with open_job(backbone_file, train, Options(preprocess="unit", profile=path)) as job:
        for exit in parse_exits(job.backbones, "stem@16,block2@48,last", "grid"):
            reach, _ = cost_of(job.profile, exit, 3)
            assert reach == pytest.approx(exit.lane.size[0] ** 2 * exit.cut.work, rel=0.01)


def test_other_weights_share_a_profile_but_another_network_does_not(profile, train, tmp_path):
    options = Options(preprocess="unit", profile=profile)
    same, other = tiny.Net(seed=1), tiny.Net()
    with open_job(same.save(tiny.resnet(same), tmp_path / "same.onnx"), train, options) as job:
        assert job.profile == read_profile(profile)
    file = other.save(other.residual(tiny.resnet(other), 32, "block4"), tmp_path / "other.onnx")
    with pytest.raises(UsageError, match="another network"), open_job(file, train, options):
        pass


def test_mistakes_name_their_cause_and_lose_nothing(
    profile, kit, backbone_file, train, cli, tmp_path
):
    def run(**options):
        export(backbone_file, train, tmp_path / "out", preprocess="unit", **options)

    for path in (kit, kit / "kit.json"):
        with pytest.raises(UsageError, match="holds no times"):
            run(profile=path)
    with pytest.raises(UsageError, match="settles how"):
        run(profile=profile, threads=4)
    notes = tmp_path / "notes.json"
    notes.write_text(json.dumps({**msgspec.to_builtins(read_profile(profile)), "lanes": 3}))
    with pytest.raises(DataError, match="not an Offramp profile"):
        run(profile=notes)
    before = notes.read_text()
    assert cli("profile", kit, "--out", notes)[0] == 2
    assert cli("kit", "--backbone", backbone_file, "--out", tmp_path)[0] == 2
    assert "not a kit" in cli("profile", tmp_path, "--out", tmp_path / "new.json")[2]
    assert notes.read_text() == before
