"""Chooses the device that a run trains on, after taking small gradient steps on it.

`torch.cuda.is_available()` only says that the driver sees a card. The build of torch may have no
kernels for it, its memory may be taken, and cuBLAS and cuDNN each fail only at their first use.
"""

from __future__ import annotations

import contextlib
import logging
import subprocess
import sys
import warnings
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from simherd.algorithms.fast.adam import FlatAdam
from simherd.errors import SettingsError
from simherd.herd.environment import worker_environment

_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
_FIXES = {
    "no kernel image": "This build of torch has no kernels for the card. Install one that has "
    f"from {_INSTALL_PAGE}; an older card needs a build for an older CUDA.",
    "driver": f"Update the NVIDIA driver, or install torch for an older CUDA from {_INSTALL_PAGE}.",
    "out of memory": "Free the card's memory; `nvidia-smi` shows what holds it.",
    "alloc_failed": "Free the card's memory; `nvidia-smi` shows what holds it.",
    "busy or unavailable": "Another program may have the card to itself; see `nvidia-smi`.",
    "no cuda gpus": "`nvidia-smi` must list a card, and CUDA_VISIBLE_DEVICES must not hide it. A "
    "container needs to be given the card, as with `docker run --gpus all`.",
    "invalid device ordinal": "Devices count from cuda:0; `nvidia-smi` lists them.",
}
_OTHER_FIX = f"Install a build of torch for that device from {_INSTALL_PAGE}."
_CUDNN_FIX = (
    "Remove other copies of cuDNN from LD_LIBRARY_PATH (on Windows, PATH), or install a build of "
    f"torch that fits the card from {_INSTALL_PAGE}."
)
_TOLERANCE = 0.05
"""As a share of the gradient's length. Cards may multiply with only three digits (TF32)."""
_CHILD_TIMEOUT_S = 120
_QUOTED_LINES = 2
_log = logging.getLogger(__name__)


class DeviceTest(IntEnum):
    """How much of a device is tried. Each includes those before it."""

    NONE = 0
    DENSE = 1
    CUDNN = 2


class DeviceChoice(NamedTuple):
    """A device that has been shown to train."""

    device: torch.device
    warning: str | None = None
    """Why it is not the best that this machine seems to have."""
    fix: str | None = None


def examine_device(name: str | None, test: DeviceTest = DeviceTest.CUDNN) -> DeviceChoice:
    """Finds a device that works. Without a `name`, the CPU replaces a failing CUDA.

    Raises a `SettingsError` if the named device fails.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if name is not None or torch.cuda.is_available():
                return _probed(torch.device("cuda" if name is None else name), test)
            # A driver that is too old or broken shows only as a warning. A missing one is silent.
            reasons = [first_line(each.message) for each in caught[:1]]
        except Exception as error:  # Each kind of device has errors of its own.
            # Only the warning names a card for which the kernels are missing.
            about_card = [each.message for each in caught if "capability" in str(each.message)]
            reasons = [first_line(each) for each in (error, *about_card[:1])]
    if not reasons:
        return DeviceChoice(torch.device("cpu"))
    failure = f"cannot be used with torch {torch.__version__}: {'. '.join(reasons)}."
    fix = next((fix for sign, fix in _FIXES.items() if sign in reasons[0].lower()), _OTHER_FIX)
    if name is not None:
        raise SettingsError(f"--torch-device {name} {failure} {fix} Or use --torch-device cpu.")
    return DeviceChoice(
        torch.device("cpu"),
        warning=f"Training uses the CPU, because CUDA {failure}",
        fix=f"{fix} With --torch-device cpu, CUDA is not tried.",
    )


def _probed(device: torch.device, test: DeviceTest) -> DeviceChoice:
    if device.type == "cpu" or test == DeviceTest.NONE:
        return DeviceChoice(device)
    _compare_with_cpu(_DenseProbe, device)
    if test == DeviceTest.DENSE or not (cudnn_failure := _probe_cudnn(device)):
        return DeviceChoice(device)
    warning = (
        f"Training uses {device} without cuDNN, which makes cameras and memory slower. "
        f"cuDNN fails: {cudnn_failure}."
    )
    return DeviceChoice(device, warning, _CUDNN_FIX)


def choose_device(name: str | None, test: DeviceTest = DeviceTest.CUDNN) -> torch.device:
    """The device that the run trains on. Warns if CUDA is there but does not work."""
    choice = examine_device(name, test)
    if choice.warning:
        _log.warning("%s %s", choice.warning, choice.fix)
    return choice.device


class _DenseProbe(nn.Module):
    """A test network that needs torch's own kernels and cuBLAS, as every run does."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.SiLU(), nn.Linear(16, 4))

    def forward(self, images: Tensor) -> Tensor:
        return torch.log_softmax(self.layers(images), 1)


class _CudnnProbe(nn.Module):
    """A test network that uses cuDNN, unless that is turned off."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.memory = nn.Conv2d(3, 8, 3), nn.LSTM(36, 8)

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.memory(self.convolution(images).flatten(2))[0]
        return output


def _probe_cudnn(device: torch.device) -> str | None:
    """If cuDNN fails, turns it off and returns why. Raises if the device fails without it too."""
    cudnn_failure = None
    if device.type == "cuda" and torch.backends.cudnn.enabled:
        cudnn_failure = _cudnn_abort(device) or _cudnn_error(device)
        if cudnn_failure is None:
            return None
        torch.backends.cudnn.enabled = False
    _compare_with_cpu(_CudnnProbe, device)
    return cudnn_failure


def first_line(problem: object) -> str:
    """Shortens an error to its first line, since CUDA's go on with general advice on debugging."""
    return str(problem).strip().partition("\n")[0][:300].rstrip(". ") or type(problem).__name__


def _cudnn_abort(device: torch.device) -> str | None:
    """Tries cuDNN in a child process, since it aborts if it cannot load one of its libraries."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(device)],
            env=worker_environment(threads=1),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_CHILD_TIMEOUT_S,
            start_new_session=True,  # Else Ctrl-C would look like its failure.
        )
    except subprocess.TimeoutExpired:
        return f"a small test did not finish in {_CHILD_TIMEOUT_S} s"
    if child.returncode == 0:
        return None
    last_output = " ".join(child.stdout.strip().splitlines()[-_QUOTED_LINES:])
    return first_line(f"a small test ended with status {child.returncode}. {last_output}")


def _cudnn_error(device: torch.device) -> str | None:
    try:
        _compare_with_cpu(_CudnnProbe, device)
    except RuntimeError as error:
        return first_line(error)
    return None


def _compare_with_cpu(build: Callable[[], nn.Module], device: torch.device) -> None:
    expected, gradient = _gradient_step(build, torch.device("cpu")), _gradient_step(build, device)
    if not (gradient - expected).norm() <= _TOLERANCE * expected.norm():
        raise RuntimeError("it computes other gradients than the CPU does")


def _gradient_step(build: Callable[[], nn.Module], device: torch.device) -> Tensor:
    """Returns the gradient. Copying it back waits for the device, whose errors arrive late."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network, images = build(), torch.rand(4, 3, 8, 8)
        optimizer = FlatAdam(dict(network.to(device).named_parameters()))
        optimizer.backward(network(images.to(device)).square().mean())
        optimizer.step(learning_rate=0.001)
        return optimizer.gradient.cpu()


if __name__ == "__main__":
    with contextlib.suppress(Exception):  # The parent meets these errors itself.
        _compare_with_cpu(_CudnnProbe, torch.device(sys.argv[1]))
