"""The choice of device, on a pretended card that fails with the errors that real ones give."""

import importlib.metadata
import tomllib
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

from simherd.checkpoints.archive import OLDEST_SAFE_TORCH, unsafe_torch_reason
from simherd.cli.doctor_checks.libraries import check_device, check_versions
from simherd.errors import SettingsError
from simherd.training.devices import choose_device

NO_KERNELS = (
    "CUDA error: no kernel image is available for execution on the device\n"
    "CUDA kernel errors might be asynchronously reported at some other API call"
)
OLD_CARD = "Found GPU0 NVIDIA GeForce GTX 1080 which is of compute capability (CC) 6.1.\nThe list"
OLD_DRIVER = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)."
)
CUDNN_OPERATIONS = ("conv2d", "lstm")


class Card(TorchFunctionMode):
    """Computes on the CPU. Between a copy to `cuda` and the copy back, `failing` calls raise."""

    def __init__(self, failing=(), error="", warning=None, scale=1.0):
        super().__init__()
        self.failing, self.error, self.warning, self.scale = failing, error, warning, scale
        self.operations = set()
        self._is_in_use = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name == "to" and str(args[1]).startswith("cuda"):
            if self.warning:
                warnings.warn(self.warning, stacklevel=1)
            self._is_in_use, args = True, (args[0], "cpu")
        if self._is_in_use:
            self.operations.add(name)
            if name in self.failing and (
                name not in CUDNN_OPERATIONS or torch.backends.cudnn.enabled
            ):
                self._is_in_use = False
                raise RuntimeError(self.error)
            if name == "cpu":
                self._is_in_use = False
                return args[0] * self.scale
        return function(*args, **kwargs or {})


@pytest.fixture
def child_runs(tmp_path, monkeypatch):
    """Makes CUDA seem present. Gives a function that sets what cuDNN does to a child process."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    monkeypatch.syspath_prepend(tmp_path)
    (script := tmp_path / "sitecustomize.py").write_text("import os; os._exit(0)")
    return script.write_text


def test_a_working_card_is_taken_after_the_operations_of_training(child_runs, said):
    random_state = torch.get_rng_state()
    with Card() as card:
        assert choose_device(None) == torch.device("cuda")
    assert {"linear", "conv2d", "lstm", "backward", "_fused_adam_"} <= card.operations
    assert torch.backends.cudnn.enabled
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not said.records


@pytest.mark.parametrize(
    ("card", "words"),
    [
        (
            {"failing": ["cat"], "error": NO_KERNELS, "warning": OLD_CARD},
            ["no kernel image", "GTX 1080", "older CUDA"],
        ),
        (
            {"failing": ["linear"], "error": "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"},
            ["CUBLAS_STATUS_ALLOC_FAILED", "Free the card's memory"],
        ),
        ({"failing": ["to"], "error": "CUDA error: out of memory"}, ["Free the card's memory"]),
        ({"failing": ["to"], "error": "No CUDA GPUs are available"}, ["CUDA_VISIBLE_DEVICES"]),
        ({"failing": ["cpu"], "error": "CUDA error: unspecified launch failure"}, ["launch"]),
        ({"scale": 0.0}, ["other gradients"]),
        ({"scale": float("nan")}, ["other gradients"]),
    ],
    ids=["old card", "cuBLAS", "memory taken", "hidden", "late error", "zeros", "NaN"],
)
def test_a_failing_card_gives_way_to_the_cpu_unless_it_is_asked_for(child_runs, said, card, words):
    with Card(**card):
        assert choose_device(None) == torch.device("cpu")
        check = check_device(None)
        with pytest.raises(SettingsError, match="--torch-device cuda:0 cannot be used") as refusal:
            choose_device("cuda:0")
        assert check_device("cuda:0").status == "problem"
    (record,) = said.records
    assert (record.levelname, check.status) == ("WARNING", "warning")
    assert record.getMessage() == f"{check.detail} {check.fix}"
    for message in (record.getMessage(), str(refusal.value)):
        assert all(word in message for word in words), message
        assert "\n" not in message


@pytest.mark.parametrize("operation", CUDNN_OPERATIONS)
def test_a_card_whose_cudnn_fails_trains_without_it(child_runs, said, operation):
    with Card([operation], "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"):
        assert choose_device("cuda") == torch.device("cuda")
    assert not torch.backends.cudnn.enabled
    assert "without cuDNN" in said.text
    assert "CUDNN_STATUS_NOT_INITIALIZED" in said.text


def test_a_cudnn_that_ends_its_process_does_not_end_the_trainer(child_runs, said):
    last_words = "Invalid handle. Cannot load symbol cudnnCreateTensorDescriptor"
    child_runs(f"import os; print({last_words!r}, flush=True); os._exit(134)")
    with Card():
        assert choose_device(None) == torch.device("cuda")
    assert not torch.backends.cudnn.enabled
    assert last_words in said.text


@pytest.mark.slow
def test_the_real_child_ends_well_where_cudnn_only_raises(child_runs, said):
    child_runs("")
    with Card():
        assert choose_device(None) == torch.device("cuda")
    assert not said.records


def test_a_driver_that_is_too_old_is_named(monkeypatch, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(OLD_DRIVER, stacklevel=1))
    assert choose_device(None) == torch.device("cpu")
    assert "driver on your system is too old" in said.text
    assert "Update the NVIDIA driver" in said.text


@pytest.mark.parametrize("name", [None, "cpu"])
def test_the_cpu_is_taken_without_a_probe_or_a_word(monkeypatch, said, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: name == "cpu")
    monkeypatch.setattr(torch, "rand", None)
    assert choose_device(name) == torch.device("cpu")
    assert check_device(name).status == "ok"
    assert not said.records


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(SettingsError, match=f"--torch-device {name} cannot be used"):
        choose_device(name)


def test_a_torch_that_reads_checkpoints_unsafely_is_named(monkeypatch, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    requirement = f"torch>={OLDEST_SAFE_TORCH}"
    assert requirement in project["dependencies"]
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: [requirement])
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.9.1+cu128")
    check = check_versions()
    assert (check.status, check.fix) == ("problem", 'pip install "torch>=2.10"')
    assert "CVE-2026-24747" in check.detail
    assert unsafe_torch_reason("2.10.0+cpu") is None
