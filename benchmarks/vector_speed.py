"""Environment steps per second of the vector adapters, beside the two that they replace.

All four step the same environments with the same random actions: Gymnasium's AsyncVectorEnv (with
shared memory, its default), Stable-Baselines3's SubprocVecEnv, HerdVectorEnv and HerdVecEnv. They
take turns for `--rounds` rounds of `--seconds` each, after a warm-up, and each figure is a median.
The ratio is that of our slower adapter to the faster peer. Use an idle machine.

Two more run beside them if they can be imported, and are in no ratio. EnvPool's CartPole is written
in C++, so it shows what leaving Python would gain. PufferLib 3.0's Multiprocessing gets a worker
for every core but one, because its processes spin while they wait. It needs no build: put its
unpacked source on PYTHONPATH, and install `gym`.
"""

import contextlib
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from benchmarks.vector_envs import Frames, cartpole
from simherd.herd.system.limits import usable_cpus

_WARM_UP_S = 0.2
_PEERS = ("AsyncVectorEnv", "SubprocVecEnv")
_OURS = ("HerdVectorEnv", "HerdVecEnv")
_NATIVE, _SPINNING = "EnvPool", "PufferLib"
_SPINS_ON_S = 0.6
"""PufferLib's workers keep a core busy for half a second after their last step."""


class Workload(NamedTuple):
    """A set of environments, and the least ratio to the peers that it must reach."""

    name: str
    factory: Callable[[], Any]
    envs: int
    shares_workers: bool
    bar: float


WORKLOADS = (
    Workload("16 CartPoles, sharing a worker for each core", cartpole, 16, True, 2.0),
    Workload("16 CartPoles, one a worker", cartpole, 16, False, 1.0),
    Workload("4 CartPoles, one a worker", cartpole, 4, False, 1.0),
    Workload("8 of 84x84x4 images, one a worker", Frames, 8, False, 1.0),
)


def open_all(workload: Workload, stack: contextlib.ExitStack, records: bool) -> dict[str, Any]:
    # Imported late, since SubprocVecEnv's workers import this module.
    from gymnasium.vector import AsyncVectorEnv
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from simherd.adapters.gymnasium import HerdVectorEnv
    from simherd.adapters.sb3 import HerdVecEnv

    factories = [workload.factory] * workload.envs
    shared = -(-workload.envs // usable_cpus()) if workload.shares_workers else 1
    options = {"envs_per_worker": shared} | ({} if records else {"record_limit": 0})
    opened: dict[str, Any] = {}
    for name, make in (
        ("AsyncVectorEnv", lambda: AsyncVectorEnv(factories)),
        ("SubprocVecEnv", lambda: SubprocVecEnv(factories, start_method="fork")),
        ("HerdVectorEnv", lambda: HerdVectorEnv(factories, **options)),
        ("HerdVecEnv", lambda: HerdVecEnv(factories, **options)),
    ):
        opened[name] = stack.enter_context(contextlib.closing(make()))
        opened[name].reset()
    if workload.factory is cartpole and importlib.util.find_spec("envpool"):
        import envpool

        opened[_NATIVE] = envpool.make_gymnasium("CartPole-v1", num_envs=workload.envs)
        opened[_NATIVE].reset()
    if importlib.util.find_spec("pufferlib"):
        opened[_SPINNING] = stack.enter_context(contextlib.closing(open_pufferlib(workload)))
        opened[_SPINNING].reset()
    return opened


def open_pufferlib(workload: Workload) -> Any:
    # On import, it puts a link into the working folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        import pufferlib.emulation
        import pufferlib.vector

    def make(buf: Any = None, seed: int = 0) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(workload.factory(), buf=buf, seed=seed)

    workers = max(n for n in range(1, max(2, usable_cpus())) if workload.envs % n == 0)
    return pufferlib.vector.make(
        make, backend="Multiprocessing", num_envs=workload.envs, num_workers=workers
    )


def steps_per_second(envs: Any, seconds: float) -> float:
    actions = np.random.default_rng(0).integers(0, 2, (997, envs.num_envs))
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        envs.step(actions[steps % len(actions)])
        steps += 1
    return steps * envs.num_envs / elapsed


def measure(workload: Workload, rounds: int, seconds: float, records: bool) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        opened = open_all(workload, stack, records)
        rates: dict[str, list[float]] = {name: [] for name in opened}
        for _ in range(rounds):
            for name, envs in opened.items():
                steps_per_second(envs, _WARM_UP_S)
                rates[name].append(steps_per_second(envs, seconds))
                time.sleep(_SPINS_ON_S * (name == _SPINNING))
    return {name: median(each) for name, each in rates.items()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("vector_speed", __doc__, has_peer=False)
    parser.add_argument("--rounds", type=positive_int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--without-recording", action="store_true", help="with record_limit=0")
    args = parser.parse_args(argv)
    figures, bars = {}, []
    for workload in WORKLOADS:
        note(workload.name)
        rates = figures[workload.name] = measure(
            workload, args.rounds, args.seconds, not args.without_recording
        )
        ratio = min(rates[name] for name in _OURS) / max(rates[name] for name in _PEERS)
        bar = f"at least {workload.bar:g}x"
        bars.append(Bar(workload.name, f"{ratio:.2f}x", bar, ratio >= workload.bar))
    names = (*_PEERS, *_OURS, _SPINNING, _NATIVE)
    rows = [
        [name, *(f"{rates[each]:,.0f}" if each in rates else "" for each in names)]
        for name, rates in figures.items()
    ]
    print_table(["Steps/s", *names], rows)
    return conclude(bars, {"steps_per_s": figures}, args.json)


if __name__ == "__main__":
    sys.exit(main())
