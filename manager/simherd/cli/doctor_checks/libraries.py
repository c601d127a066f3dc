"""Checks of the Python installation."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from simherd.checkpoints.archive import unsafe_torch_reason
from simherd.cli.doctor_checks.check import Check
from simherd.diagnosis.catalogue import BY_CODE
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence
from simherd.errors import SettingsError
from simherd.version import __version__

_PROBE_TIMEOUT_S = 180


def check_versions() -> Check:
    versions = {"simherd": __version__, "python": platform.python_version()}
    unfit = []
    for requirement in map(Requirement, importlib.metadata.requires("simherd") or ()):
        if requirement.marker is None:
            try:
                version = versions[requirement.name] = importlib.metadata.version(requirement.name)
            except importlib.metadata.PackageNotFoundError:
                version = versions[requirement.name] = "missing"
            if version == "missing" or not requirement.specifier.contains(version, True):
                unfit.append(f'"{requirement}"')
    detail = ", ".join(f"{name} {version}" for name, version in versions.items())
    if unfit:
        if danger := unsafe_torch_reason(versions.get("torch", "missing")):
            detail += f"\n{danger}"
        return Check("versions", "problem", detail, f"pip install {' '.join(unfit)}", versions)
    return Check("versions", "ok", detail, data=versions)


def check_cpu() -> Check:
    data = {"system": platform.platform(), "python_built_for": sysconfig.get_platform()}
    detail = f"{data['system']}; Python is built for {data['python_built_for']}"
    if emulator := _emulator():
        return Check(
            "cpu",
            "problem",
            f"{detail}, and runs under {emulator}. Numeric libraries can die there with an "
            "illegal instruction.",
            "Install an arm64 Python (or use an arm64 image), and make the environment anew.",
            data,
        )
    return Check("cpu", "ok", detail, data=data)


def _emulator() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            command = ["sysctl", "-n", "sysctl.proc_translated"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
            return "Rosetta" if answer.strip() == "1" else None
        if platform.system() == "Linux" and "VirtualApple" in Path("/proc/cpuinfo").read_text():
            return "Rosetta"
    if platform.machine() == "ARM64" and sysconfig.get_platform() in ("win32", "win-amd64"):
        return "Windows' x86 emulation"
    return None


def check_computation() -> Iterator[Check]:
    """Tries torch and NumPy in a child process, so that a crash can be reported."""
    command = [sys.executable, "-P", "-m", "simherd.cli.doctor_checks.probe"]
    try:
        probe = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        detail = f"A small computation did not finish in {_PROBE_TIMEOUT_S} s."
        yield Check("torch", "problem", detail, "Reinstall torch in a clean environment.")
        return
    facts: dict[str, Any] = {}
    for line in probe.stdout.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # Libraries print what they like.
            facts |= json.loads(line)
    if "openmp" in facts:
        yield _check_openmp(facts["openmp"])
    if probe.returncode or "agrees" not in facts:
        evidence = Evidence(
            process="trainer",
            phase="launch",
            symptom="exit",
            returncode=probe.returncode,
            output=probe.stderr.decode(errors="replace"),
        )
        yield Check.of_cause("torch", diagnose(evidence))
    elif not facts["agrees"]:
        detail = "torch and NumPy disagree on a matrix product."
        yield Check("torch", "problem", detail, "Reinstall both in a clean environment.", facts)
    else:
        gpus = ", ".join(facts["gpus"]) or "none"
        detail = f"a test computation works; {facts['threads']} threads; CUDA devices: {gpus}"
        yield Check("torch", "ok", detail, data=facts)


def check_device(name: str | None) -> Check:
    """Reports the device that a run would choose. Call it only once torch is known to load."""
    from simherd.training.devices import examine_device

    try:
        choice = examine_device(name)
    except SettingsError as error:
        return Check("device", "problem", str(error))
    data = {"device": str(choice.device)}
    if choice.warning:
        return Check("device", "warning", choice.warning, choice.fix, data)
    return Check("device", "ok", str(choice.device), data=data)


def _check_openmp(runtimes: list[str]) -> Check:
    data = {"runtimes": runtimes}
    listed = "\n".join(runtimes) or "no runtime is loaded"
    # Intel's and LLVM's runtimes abort on meeting each other. GNU's and Microsoft's do not.
    aborting = [path for path in runtimes if Path(path).name.startswith(("libiomp", "libomp"))]
    if len(aborting) > 1:
        detail = f"{len(aborting)} runtimes that cannot share a process are loaded:\n{listed}"
        return Check("openmp", "problem", detail, BY_CODE["omp-15"].fix, data)
    if os.environ.get("KMP_DUPLICATE_LIB_OK", "").lower() not in ("", "0", "false"):
        detail = f"KMP_DUPLICATE_LIB_OK is set, which hides conflicts.\n{listed}"
        return Check("openmp", "warning", detail, "Unset it; it is not needed here.", data)
    return Check("openmp", "ok", listed, data=data)
