"""Which device a run trains on, and what the user should know about that."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch

from simherd.errors import SettingsError
from simherd.training.device_probe import first_line, probe

_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
_FIXES = {
    "no kernel image": "This build of torch has no kernels for the card. Install one that has "
    f"from {_INSTALL_PAGE}; an older card needs a build for an older CUDA.",
    "driver": f"Update the NVIDIA driver, or install torch for an older CUDA from {_INSTALL_PAGE}.",
    "out of memory": "Free the card's memory; `nvidia-smi` shows what holds it.",
    "alloc_failed": "Free the card's memory; `nvidia-smi` shows what holds it.",
    "busy or unavailable": "Another program may have the card to itself; see `nvidia-smi`.",
    "invalid device ordinal": "Devices count from cuda:0; `nvidia-smi` lists them.",
}
_OTHER_FIX = f"Install a build of torch for that device from {_INSTALL_PAGE}."
_CUDNN_FIX = (
    "Remove other copies of cuDNN from LD_LIBRARY_PATH (on Windows, PATH), or install a build of "
    f"torch that fits the card from {_INSTALL_PAGE}."
)


class DeviceChoice(NamedTuple):
    """A device that has been shown to train."""

    device: torch.device
    warning: str | None = None
    """Why it is not the best that this machine seems to have."""
    fix: str | None = None


def examine_device(name: str | None) -> DeviceChoice:
    """Without a name, CUDA gives way to the CPU if it fails. A named device is refused instead."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if name is not None or torch.cuda.is_available():
                return _probed(torch.device("cuda" if name is None else name))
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


def _probed(device: torch.device) -> DeviceChoice:
    if device.type == "cpu" or not (cudnn_failure := probe(device)):
        return DeviceChoice(device)
    warning = (
        f"Training uses {device} without cuDNN, which makes cameras and memory slower. "
        f"cuDNN fails: {cudnn_failure}."
    )
    return DeviceChoice(device, warning, _CUDNN_FIX)
