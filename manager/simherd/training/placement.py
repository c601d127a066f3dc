"""Decides which behaviors learn on a card. The limits come from `benchmarks.devices`."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator

import torch
import torch.utils.deterministic
from mlagents_envs.base_env import BehaviorSpec

from simherd.networks.work import multiplications_per_step
from simherd.registries import ALGORITHMS
from simherd.rollouts.policy import fewest_agents_for_a_gpu
from simherd.settings import BehaviorSettings
from simherd.training.devices import DeviceTest, choose_device

_LEAST_WORK_FOR_A_GPU = 1 << 25
"""In multiplications for a minibatch. With less, a card saves under a millisecond of a
gradient step, as most of its time goes to launching kernels."""
_GROUP_CRITIC_FACTOR = 8
"""About how many times longer than PPO's a gradient step of POCA takes, for groups of three."""
_log = logging.getLogger(__name__)


class DevicePicker:
    """Gives each behavior the device to learn on, and says why if there is a choice.

    Starting CUDA takes seconds and memory, and testing cuDNN takes seconds more. So each waits for
    the first behavior that needs it.
    """

    def __init__(self, name: str | None) -> None:
        """A device that is named is tested at once, and takes every behavior."""
        self._name = name
        self._tested = DeviceTest.NONE if name is None else DeviceTest.DENSE
        self._best = choose_device(name, self._tested)

    def for_behavior(
        self,
        name: str,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        acting_agents: int | None = None,
    ) -> torch.device:
        """For a behavior that does not learn, give `acting_agents`: the agents in one step."""
        if self._best.type == "cpu":
            return self._best
        work = work_of_an_actor(spec, settings)
        if acting_agents is None:
            gains = gains_from_a_gpu(work, settings)
            what = f"batches of {settings.hyperparameters.batch_size}"
        else:
            gains, what = (
                acting_agents >= fewest_agents_for_a_gpu(work),
                f"steps of {acting_agents} agents",
            )
        if self._name is None and not gains:
            _log.info(
                "%s stays on the CPU: its network and its %s are too small to gain from %s. To use "
                "that all the same, give --torch-device %s.",
                name,
                what,
                self._best,
                self._best,
            )
            return torch.device("cpu")
        test = DeviceTest.CUDNN if _may_use_cudnn(spec, settings) else DeviceTest.DENSE
        if test > self._tested:
            self._best, self._tested = choose_device(self._name, test), test
        if self._best.type != "cpu":
            _log.info("%s is on %s. %s", name, self._best, _where_it_acts(work))
        return self._best

    @contextlib.contextmanager
    def repeatably(self, is_wanted: bool) -> Iterator[None]:
        """Turns on torch's deterministic GPU kernels. torch warns if an operation has none."""
        if not is_wanted or self._best.type == "cpu" or torch.get_deterministic_debug_mode():
            yield
            return
        options = torch.utils.deterministic
        fills = options.fill_uninitialized_memory  # type: ignore[attr-defined]
        options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_deterministic_debug_mode("warn")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode("default")
            options.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def work_of_an_actor(spec: BehaviorSpec, settings: BehaviorSettings) -> int:
    """In multiplications for one agent's step. It draws on no generator of the run."""
    algorithm = ALGORITHMS[settings.trainer_type]
    with torch.random.fork_rng(devices=[]):
        actor = algorithm.new_actor(spec, settings.network_settings, torch.Generator())
    return multiplications_per_step(actor)


def gains_from_a_gpu(actors_work: int, settings: BehaviorSettings) -> bool:
    algorithm = ALGORITHMS[settings.trainer_type]
    work: int = actors_work * algorithm.networks_in_a_step * settings.hyperparameters.batch_size
    return work * (_GROUP_CRITIC_FACTOR if algorithm.needs_groups else 1) >= _LEAST_WORK_FOR_A_GPU


def _may_use_cudnn(spec: BehaviorSpec, settings: BehaviorSettings) -> bool:
    has_images = any(len(sensor.shape) == 3 for sensor in spec.observation_specs)
    return has_images or settings.has_plugins or settings.network_settings.memory is not None


def _where_it_acts(work: int) -> str:
    agents = fewest_agents_for_a_gpu(work)
    if agents == 1:
        return "It acts there too."
    if agents == math.inf:
        return "It acts on the CPU, which is quicker for one step of so small a network."
    return f"It acts there for {agents} or more agents at once. For fewer, the CPU is quicker."
