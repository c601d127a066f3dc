"""Checks of the machine, for the run that the settings describe."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from simherd.cli.doctor_checks.check import Check
from simherd.diagnosis.catalogue import BY_CODE
from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.descriptors import reserve_descriptors
from simherd.herd.environment import PROXY_VARIABLES
from simherd.herd.system.limits import describe_bytes, memory_limit, usable_cpus
from simherd.settings import RunSettings
from simherd.training.settings_checks import is_python_env
from simherd.unity import ports
from simherd.unity.players import has_flag

_EXEMPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")  # gRPC reads only these spellings.
_TRAINER_MEMORY = 600 << 20
_WORKER_AND_SMALL_PLAYER_MEMORY = 200 << 20
_LITTLE_DISK = 500 << 20


def check_machine(settings: RunSettings) -> Iterator[Check]:
    if settings.simherd.is_on_other_machines:
        fix = "Run it on each node too, with that node's part of --num-envs."
        yield Check("ray", "warning", "the doctor checks this machine, not the cluster", fix)
    yield _check_cores()
    yield _check_memory(settings.env_settings.first_count)
    yield _check_descriptors(settings.env_settings.first_count)
    yield _check_disk(Path(settings.checkpoint_settings.results_dir).expanduser())
    yield _check_ports(settings)
    yield _check_proxies(launches=settings.env_settings.env_path is not None)
    yield _check_display(settings)


def _check_cores() -> Check:
    data = {"usable": usable_cpus(), "installed": os.cpu_count()}
    detail = f"{data['usable']} of {data['installed']} usable, after affinity and container limits"
    return Check("cores", "ok", detail, data=data)


def _check_memory(workers: int) -> Check:
    limit = memory_limit()
    needed = _TRAINER_MEMORY + workers * _WORKER_AND_SMALL_PLAYER_MEMORY
    detail, data = f"{describe_bytes(limit)}, after container limits", {"limit_bytes": limit}
    if limit < needed:
        detail += f"; {workers} small players and the trainer need about {describe_bytes(needed)}"
        return Check("memory", "warning", detail, "Lower --num-envs, or raise the limit.", data)
    return Check("memory", "ok", detail, data=data)


def _check_descriptors(workers: int) -> Check:
    try:
        reserve_descriptors(workers)
    except KnownFailure as failure:
        return Check("descriptors", "problem", failure.summary, failure.fix)
    return Check("descriptors", "ok", f"enough open files are allowed for --num-envs {workers}")


def _check_disk(results: Path) -> Check:
    # Path.exists raises inside a folder that may not be entered.
    folder = next(
        place for place in (results, *results.absolute().parents) if os.path.exists(place)
    )
    free = shutil.disk_usage(folder).free
    detail, data = f"{describe_bytes(free)} free for {results}", {"free_bytes": free}
    fix = "Choose another --results-dir."
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return Check("disk", "problem", f"{folder} is no folder that can be written to", fix, data)
    if free < _LITTLE_DISK:
        return Check("disk", "warning", detail, fix, data)
    return Check("disk", "ok", detail, data=data)


def _check_ports(settings: RunSettings) -> Check:
    env, own = settings.env_settings, settings.simherd
    wanted = list(range(env.base_port, env.base_port + env.first_count))
    if env.env_path is None and env.num_envs == 1:
        wanted = [own.editor_port]
    dials_here = not is_python_env(env.env_path) if env.env_path else own.listen is None
    if dials_here and (problem := ports.localhost_problem()):
        detail = f"Unity dials `localhost`, which {problem}"
        return Check("ports", "problem", detail, BY_CODE["localhost-unresolved"].fix)
    try:
        addresses = ports.listening_addresses(None if env.env_path else own.listen)
    except KnownFailure as failure:
        return Check("ports", "problem", failure.summary, failure.fix)
    taken = [port for port in wanted if not ports.is_free(addresses, port)]
    data = {"addresses": addresses, "wanted": wanted, "taken": taken}
    if not taken:
        span = f"{wanted[0]} to {wanted[-1]}" if len(wanted) > 1 else wanted[0]
        return Check("ports", "ok", f"{span} free on {' and '.join(addresses)}", data=data)
    detail = "; ".join(f"{port} is held by {ports.describe_holder(port)}" for port in taken)
    if env.env_path:
        return Check("ports", "ok", f"{detail}. Free ports will be used instead.", data=data)
    fix = "End that process, or choose another port here and in Unity."
    return Check("ports", "problem", detail, fix, data)


def _check_proxies(launches: bool) -> Check:
    # Names only: a proxy's address may hold a password, and this goes into bug reports.
    names = sorted(name for name in os.environ if name.lower() in PROXY_VARIABLES)
    data = {"set": names}
    if not names:
        return Check("proxies", "ok", "none is set", data=data)
    exempt = next(filter(None, map(os.environ.get, _EXEMPTION_VARIABLES)), "")
    if launches or "localhost" in exempt or exempt == "*":
        return Check("proxies", "ok", f"{', '.join(names)} set; loopback is exempt", data=data)
    detail = f"{', '.join(names)} set. An Editor that has these too dials the proxy, not simherd."
    return Check("proxies", "warning", detail, "Add localhost to no_proxy for the Editor.", data)


def _check_display(settings: RunSettings) -> Check:
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    data = {"display": display}
    if display or not sys.platform.startswith("linux"):
        return Check("display", "ok", display or "this system always has one", data=data)
    path = settings.env_settings.env_path
    arguments = settings.env_settings.env_args or ()
    no_graphics = settings.engine_settings.no_graphics or has_flag(arguments, "-nographics")
    if path is None or is_python_env(path) or no_graphics:
        return Check("display", "ok", "none, and none is needed without graphics", data=data)
    fix = BY_CODE["no-display"].fix
    return Check("display", "warning", "none, but the player is to run with graphics", fix, data)
