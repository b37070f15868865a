import logging
from types import SimpleNamespace

import onnxruntime
import pytest

from offramp.devices import choosing as devices
from offramp.devices import sessions
from offramp.devices.choosing import Device, choose_device
from offramp.devices.cuda import availability
from offramp.devices.sessions import open_session
from offramp.errors import DeviceError, UsageError

NHWC = "com.ms.internal.nhwc"


@pytest.fixture(autouse=True)
def cpu_wheel(monkeypatch, tmp_path):
    """Whatever is really installed, these tests begin with the CPU's wheel alone."""
    (tmp_path / "onnxruntime-1.32.0.dist-info").mkdir()
    monkeypatch.setattr(onnxruntime, "__file__", str(tmp_path / "onnxruntime" / "__init__.py"))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    availability.find_obstacle.cache_clear()
    yield
    availability.find_obstacle.cache_clear()


@pytest.fixture
def gpu_wheel(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [availability.PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)


@pytest.fixture
def gpu(gpu_wheel, monkeypatch):
    monkeypatch.setattr(availability, "_convolve", lambda: None)


@pytest.fixture
def messages(monkeypatch, caplog):
    monkeypatch.setattr(devices.log, "handlers", [caplog.handler])
    monkeypatch.setattr(devices.log, "propagate", False)
    caplog.set_level(logging.INFO, devices.log.name)
    return lambda: [(record.levelname, record.getMessage()) for record in caplog.records]


@pytest.mark.parametrize("arguments", [("gpu",), ("cpu", 0), ("cpu", 1, 0)])
def test_wrong_arguments(arguments):
    with pytest.raises(UsageError):
        choose_device(*arguments)


def test_cuda_fails_with_cause_and_remedy_and_prints_no_result(cli, model_folder, held_out_paths):
    status, output, errors = cli("predict", model_folder, held_out_paths[0], "--device", "cuda")
    assert (status, output) == (1, "")
    assert "built without CUDA" in errors
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in errors


def test_both_wheels_are_detected(gpu, tmp_path):
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    with pytest.raises(DeviceError, match=r"both installed.*\n.*pip uninstall onnxruntime onnx"):
        choose_device("cuda")


def test_a_missing_library_is_named_and_stays_off_the_output(gpu_wheel, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so"))
    with pytest.raises(DeviceError, match=r"libcublas\.so"):
        choose_device("cuda")
    assert capsys.readouterr().out == ""


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_falls_back_to_the_cpu_is_refused(gpu_wheel, monkeypatch, backbone_file):
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(session, "get_providers", lambda self: ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match="nvidia-smi"):
        choose_device("cuda")
    monkeypatch.setattr(availability, "_convolve", lambda: None)
    availability.find_obstacle.cache_clear()
    with pytest.raises(DeviceError, match="could not start CUDA"):
        open_session(backbone_file, Device("cuda", 1, 1))


def test_the_trial_convolution_is_a_graph_that_runs(gpu_wheel, monkeypatch):
    monkeypatch.setattr(availability, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert availability.find_obstacle() is None


def test_auto_says_that_it_chose_the_cpu(messages):
    assert choose_device(threads=3) == Device("cpu", 3, 8)
    assert messages() == [("INFO", "Using the CPU.")]


def test_auto_says_that_it_chose_cuda(gpu, messages):
    assert choose_device(threads=3) == Device("cuda", 3, 64)
    assert messages() == [("INFO", "Using CUDA.")]


def test_auto_warns_of_a_broken_installation(messages, tmp_path):
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    assert choose_device().kind == "cpu"
    ((level, text),) = messages()
    assert level == "WARNING"
    assert "both installed" in text


def test_auto_leaves_an_int8_model_on_the_cpu(model_folder, gpu, messages):
    assert choose_device(model=model_folder).kind == "cpu"
    assert "INT8" in messages()[-1][1]
    assert choose_device("cuda", model=model_folder).kind == "cuda"


def test_auto_does_not_start_cuda_for_an_int8_model(model_folder, gpu_wheel, monkeypatch):
    monkeypatch.delattr(onnxruntime, "preload_dlls")
    assert choose_device(model=model_folder).kind == "cpu"


def test_an_old_card_is_told_which_wheel_to_take(gpu_wheel, monkeypatch):
    monkeypatch.setattr(availability, "_convolve", lambda: 1 / 0)
    with pytest.raises(DeviceError, match=r"driver 580.*Turing.*<1\.26"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("domain", "batch", "fused"),
    [(NHWC, 8, "1"), ("", 8, None), (NHWC, 4, None), (NHWC, None, None)],
)
def test_biases_are_fused_only_for_full_batches_with_every_convolution_channels_last(
    gpu, monkeypatch, domain, batch, fused
):
    convolution = SimpleNamespace(op_type="Conv", domain=domain)
    monkeypatch.setattr(sessions, "_open", lambda graph, options, provider, settings: settings)
    monkeypatch.setattr(sessions, "_nodes", lambda session, provider: [convolution])
    settings = open_session(b"", Device("cuda", 1, 8, compiles=True), batch=batch)
    assert (settings["prefer_nhwc"], settings.get("fuse_conv_bias")) == ("1", fused)
    assert "fuse_conv_bias" not in open_session(b"", Device("cuda", 1, 8), batch=batch)
    assert "fuse_conv_bias" not in open_session(b"", Device("cuda", 1, 1, compiles=True), batch=1)
