import logging
import os
import shutil

import pytest

import offramp
import tiny
from imagined import timed_by_work, usual_time
from offramp.cli import main
from offramp.devices.profiles import time_lanes


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["OFFRAMP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def steady_machine():
    """Export plans by the clock, and a tiny network's INT8 is faster on some CPUs only."""

    def steady(*given, **named):
        return timed_by_work(time_lanes(*given, **named), usual_time)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offramp.devices.timing._MOST_ROUNDS", 2)
        patch.setattr("offramp_export.plan.costs.time_lanes", steady)
        yield


@pytest.fixture(scope="session")
def backbone_file(tmp_path_factory):
    net = tiny.Net()
    return net.save(tiny.resnet(net), tmp_path_factory.mktemp("backbone") / "tiny.onnx")


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return tiny.write_pictures(tmp_path_factory.mktemp("train"), each=100)


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return tiny.write_pictures(tmp_path_factory.mktemp("held_out"), each=40, seed=1)


@pytest.fixture(scope="session")
def held_out_paths(held_out):
    return sorted(held_out.glob("*/*.bmp"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, backbone_file, train, private_cache):
    """Three INT8 stages that all answer some images: one starts, one continues, one restarts."""
    from offramp_export import export

    out = tmp_path_factory.mktemp("exported") / "model"
    exits = "stem@48,down@48,last"
    export(
        backbone_file,
        train,
        out,
        exits=exits,
        precision="int8",
        preprocess="inception",
        alpha=0.025,
        device="cpu",
    )
    return out


@pytest.fixture(scope="session")
def model(model_folder):
    return offramp.load(model_folder, device="cpu")


@pytest.fixture
def model_copy(model_folder, tmp_path):
    """A model that a test may change."""
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.fixture
def cli(capsys):
    """Run the program in this process, and return its status, output and messages."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        for package in ("offramp", "offramp_calibrate", "offramp_export"):
            logging.getLogger(package).handlers.clear()
            logging.getLogger(package).propagate = True
        return exit.value.code, *capsys.readouterr()

    return run
