"""Finds out whether a device can train, by taking small gradient steps on it.

`torch.cuda.is_available()` only says that the driver sees a card. The build of torch may have no
kernels for it, its memory may be taken, and cuBLAS and cuDNN each fail only at their first use.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from simherd.herd.environment import worker_environment
from simherd.learning.adam import FlatAdam

_TOLERANCE = 0.05
"""Of the gradient's length. Cards may multiply with only three decimal digits (TF32)."""
_CHILD_TIMEOUT_S = 120
_QUOTED_LINES = 2


class _Dense(nn.Module):
    """Needs torch's own kernels and cuBLAS, as every run does."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.SiLU(), nn.Linear(16, 4))

    def forward(self, images: Tensor) -> Tensor:
        return torch.log_softmax(self.layers(images), 1)


class _CameraWithMemory(nn.Module):
    """Uses cuDNN, unless that is turned off."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.memory = nn.Conv2d(3, 8, 3), nn.LSTM(36, 8)

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.memory(self.convolution(images).flatten(2))[0]
        return output


def probe(device: torch.device) -> str | None:
    """Raises if the device cannot train. If only cuDNN fails, turns that off and returns why."""
    _compare_with_cpu(_Dense, device)
    cudnn_failure = None
    if device.type == "cuda" and torch.backends.cudnn.enabled:
        cudnn_failure = _cudnn_abort(device) or _cudnn_error(device)
        if cudnn_failure is None:
            return None
        torch.backends.cudnn.enabled = False
    _compare_with_cpu(_CameraWithMemory, device)
    return cudnn_failure


def first_line(problem: object) -> str:
    """CUDA's errors go on with general advice on debugging."""
    return str(problem).strip().partition("\n")[0][:300].rstrip(". ") or type(problem).__name__


def _cudnn_abort(device: torch.device) -> str | None:
    """cuDNN ends a process in which it cannot load one of its libraries, so a child goes first."""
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
        _compare_with_cpu(_CameraWithMemory, device)
    except RuntimeError as error:
        return first_line(error)
    return None


def _compare_with_cpu(build: Callable[[], nn.Module], device: torch.device) -> None:
    expected, gradient = _gradient_step(build, torch.device("cpu")), _gradient_step(build, device)
    if not (gradient - expected).norm() <= _TOLERANCE * expected.norm():
        raise RuntimeError("it computes other gradients than the CPU does")


def _gradient_step(build: Callable[[], nn.Module], device: torch.device) -> Tensor:
    """The gradient. Copying it back waits for the device, whose errors arrive late."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network, images = build(), torch.rand(4, 3, 8, 8)
        optimizer = FlatAdam(dict(network.to(device).named_parameters()))
        optimizer.backward(network(images.to(device)).square().mean())
        optimizer.step(learning_rate=0.001)
        return optimizer.gradient.cpu()


if __name__ == "__main__":
    with contextlib.suppress(Exception):  # The parent meets these errors itself.
        _compare_with_cpu(_CameraWithMemory, torch.device(sys.argv[1]))
