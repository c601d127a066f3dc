"""Where learning and acting are quicker, on the CPU or on a GPU, by the size of the network.

The limits in `training/placement.py` and `rollouts/policy.py` come from these figures. Learning is
the time to take in a buffer of random steps and update from it, divided by its gradient steps. The
CPU gets up to each number of `--cores`, of which it takes as many as a run would. Acting is the
time to choose the actions of some agents, on one thread as in a run. Each figure is the least of a
few rounds, after one that warms up. No simulator runs. Use an idle machine.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType

from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from simherd.algorithms.base import Algorithm
from simherd.registries import ALGORITHMS
from simherd.reporting.timers import Timers
from simherd.rollouts import policy
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.specs import Array
from simherd.training.devices import examine_device
from simherd.training.placement import gains_from_a_gpu, work_of_an_actor
from simherd.training.stop import Stop
from simherd.training.updates import ThreadBudget, Updater
from tests.learning.builders import Scene, random_inputs

MOST_LOSS = 2.0
"""How many times slower than the other place the chosen one may be."""
AGENTS = (1, 8, 64, 512)
_MINIBATCHES, _EPISODE_STEPS, _ROUNDS, _ACTING_CALLS = 8, 16, 3, 10
_PROPERTIES = {1: (1,), 2: (4, 1), 3: (1, 2, 2)}
CPU = torch.device("cpu")


class Network(NamedTuple):
    """One behavior's sensors, actions and sizes."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    actions: ActionSpec
    batch_size: int
    units: int
    layers: int = 2
    trainer_type: str = "ppo"
    encoder: str = "simple"
    has_memory: bool = False

    @property
    def spec(self) -> BehaviorSpec:
        sensors = [
            ObservationSpec(shape, _PROPERTIES[len(shape)], ObservationType.DEFAULT, str(shape))
            for shape in self.shapes
        ]
        return BehaviorSpec(sensors, self.actions)

    @property
    def settings(self) -> BehaviorSettings:
        rows = _MINIBATCHES * self.batch_size
        hyper = {"batch_size": self.batch_size, "buffer_size": rows - 1}
        if self.trainer_type == "sac":
            hyper |= {"buffer_size": 8 * rows, "steps_per_update": self.batch_size // 3}
        network = {"hidden_units": self.units, "num_layers": self.layers, "normalize": True}
        network |= {"vis_encode_type": self.encoder}
        if self.has_memory:
            network |= {"memory": {"sequence_length": _EPISODE_STEPS, "memory_size": 128}}
        return BehaviorSettings(
            trainer_type=self.trainer_type, hyperparameters=hyper, network_settings=network
        )

    @property
    def work(self) -> int:
        return work_of_an_actor(self.spec, self.settings)

    def on(self, device: torch.device) -> Algorithm:
        return ALGORITHMS[self.trainer_type](self.spec, self.settings, 1, device, None)


_BALL, _BLOCK = (((8,),), ActionSpec(2, ())), (((32,),), ActionSpec(0, (3, 3)))
_CRAWLER, _BUTTONS = (((243,),), ActionSpec(39, ())), ActionSpec(0, (5,))
NETWORKS = (
    Network("3DBall", *_BALL, 64, 128),
    Network("3DBall, batch 512", *_BALL, 512, 128),
    Network("3DBall, batch 2,048", *_BALL, 2048, 128),
    Network("PushBlock", *_BLOCK, 128, 256),
    Network("PushBlock, batch 512", *_BLOCK, 512, 256),
    Network("PushBlock, batch 1,024", *_BLOCK, 1024, 256),
    Network("Crawler, batch 128", *_CRAWLER, 128, 512, 3),
    Network("Crawler", *_CRAWLER, 2048, 512, 3),
    Network("Crawler, 1,024 units", *_CRAWLER, 512, 1024, 3),
    Network("Hallway", *_BLOCK, 128, 128, has_memory=True),
    Network("Hallway, batch 1,024", *_BLOCK, 1024, 128, has_memory=True),
    Network("Buffer Sensor", ((8,), (20, 8)), _BUTTONS, 256, 128),
    Network("Camera 20x20", ((3, 20, 20),), _BUTTONS, 32, 128, 1),
    Network("Camera 40x40", ((3, 40, 40),), _BUTTONS, 32, 128, 1),
    Network("GridWorld", ((3, 84, 84),), _BUTTONS, 32, 128, 1),
    Network("GridWorld, resnet", ((3, 84, 84),), _BUTTONS, 32, 128, 1, encoder="resnet"),
    Network("3DBall, SAC", *_BALL, 64, 64, trainer_type="sac"),
    Network("PushBlock, SAC", *_BLOCK, 128, 256, trainer_type="sac"),
    Network("Crawler, SAC", *_CRAWLER, 256, 512, 3, trainer_type="sac"),
    Network("3DBall, POCA", *_BALL, 64, 128, trainer_type="poca"),
    Network("PushBlock, POCA", *_BLOCK, 128, 256, trainer_type="poca"),
    Network("PushBlockCollab", *_BLOCK, 1024, 256, trainer_type="poca"),
)


def _as_decoded(observations: Sequence[Array]) -> list[Array]:
    """Images reach the trainer as bytes."""
    return [
        (np.abs(values) % 1 * 255).astype(np.uint8) if values.ndim == 4 else values
        for values in observations
    ]


def buffer_for(network: Network) -> Rollout:
    agents = _MINIBATCHES * network.batch_size // _EPISODE_STEPS
    scene = Scene(network.on(CPU), agents, _EPISODE_STEPS)
    if network.trainer_type == "poca":
        scene.groups = (1 + np.arange(agents) // 3).astype(np.int32)
    rollout = scene.episodes(_EPISODE_STEPS, reward=0.1)
    for observations in (rollout.observations, rollout.final_observations):
        observations[:] = _as_decoded(observations)
    return rollout


def _least_of_rounds(measure: Callable[[], float]) -> float:
    measure()
    return min(measure() for _ in range(_ROUNDS))


def learning_ms(network: Network, rollout: Rollout, device: torch.device, cores: int) -> float:
    algorithm = network.on(device)
    torch.set_num_threads(cores)
    threads = ThreadBudget(is_repeatable=True)
    torch.set_num_threads(1)
    updater = Updater(
        algorithm=algorithm,
        settings=algorithm.settings,
        threads=threads,
        timers=Timers(),
        stop=Stop(),
    )

    def update() -> float:
        before, start = algorithm.optimizer.steps, time.perf_counter()
        updater.add(rollout)
        updater.start(0).means()  # This waits for the device.
        return 1e3 * (time.perf_counter() - start) / (algorithm.optimizer.steps - before)

    return _least_of_rounds(update)


def acting_us(network: Network, device: torch.device) -> list[float]:
    with mock.patch.object(policy, "fewest_agents_for_a_gpu", return_value=1):
        acting = policy.Policy(network.name, network.on(device).actor, 1, deterministic=False)

    def for_agents(agents: int) -> float:
        observations, mask = random_inputs(network.spec, agents)
        observations, size = _as_decoded(observations), acting.memory_size
        memory = np.zeros((agents, size), np.float32) if size else None
        calls = max(1, min(_ACTING_CALLS, 128 // agents))

        def choose() -> float:
            start = time.perf_counter()
            for _ in range(calls):
                acting.choose(observations, mask, memory)
            return 1e6 * (time.perf_counter() - start) / calls

        return _least_of_rounds(choose)

    return [for_agents(agents) for agents in AGENTS]


def compare_learning(
    networks: Sequence[Network], gpu: torch.device, cores: Sequence[int]
) -> tuple[list[dict[str, Any]], Bar]:
    """The bar compares with the CPU at the first number of cores."""
    figures, rows, losses = [], [], {}
    for network in networks:
        rollout = buffer_for(network)
        on_cpu = [learning_ms(network, rollout, CPU, count) for count in cores]
        on_gpu = learning_ms(network, rollout, gpu, cores[0])
        goes_to_gpu = gains_from_a_gpu(network.work, network.settings)
        losses[network.name] = (on_gpu if goes_to_gpu else on_cpu[0]) / min(on_gpu, on_cpu[0])
        figures.append({"network": network.name, "cpu_ms": on_cpu, "gpu_ms": on_gpu})
        times = (f"{ms:.2f}" for ms in (*on_cpu, on_gpu))
        rows.append([network.name, *times, "GPU" if goes_to_gpu else "CPU"])
        note(", ".join(rows[-1]))
    columns = (f"{count} cores" for count in cores)
    print_table(["A gradient step (ms)", *columns, "GPU", "It learns on the"], rows)
    return figures, _worst_loss("Learning", losses)


def compare_acting(
    networks: Sequence[Network], gpu: torch.device
) -> tuple[list[dict[str, Any]], Bar]:
    actors: dict[Network, Network] = {}
    for network in networks:
        actors.setdefault(network._replace(name="", batch_size=0, trainer_type=""), network)
    figures, rows, losses = [], [], {}
    for network in actors.values():
        on_cpu, on_gpu = acting_us(network, CPU), acting_us(network, gpu)
        fewest, cells = policy.fewest_agents_for_a_gpu(network.work), []
        for agents, cpu_us, gpu_us in zip(AGENTS, on_cpu, on_gpu, strict=True):
            chosen = gpu_us if agents >= fewest else cpu_us
            if fewest < math.inf:  # A small network stays on the CPU by rule, whatever the crowd.
                losses[f"{network.name} with {agents} agents"] = chosen / min(cpu_us, gpu_us)
            cells.append(f"{cpu_us:,.0f} / {gpu_us:,.0f}")
        figures.append({"network": network.name, "cpu_us": on_cpu, "gpu_us": on_gpu})
        rows.append([network.name, *cells, "never" if fewest == math.inf else str(fewest)])
        note(", ".join(rows[-1]))
    columns = (f"For {agents}" for agents in AGENTS)
    print_table(["Acting (µs, CPU / GPU)", *columns, "On the GPU from"], rows)
    return figures, _worst_loss("Acting", losses)


def _worst_loss(what: str, losses: Mapping[str, float]) -> Bar:
    name, loss = max(losses.items(), key=lambda item: item[1], default=("none", 1.0))
    measured, bar = f"{loss:.2f}x, for {name}", f"at most {MOST_LOSS:g}x"
    return Bar(f"{what}: the chosen device / the quicker one", measured, bar, loss <= MOST_LOSS)


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("devices", __doc__, has_peer=False)
    names = [network.name for network in NETWORKS]
    parser.add_argument("--networks", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--cores", nargs="+", type=positive_int, default=[2, 8])
    parser.add_argument("--torch-device", default="cuda")
    options = parser.parse_args(argv)
    gpu = examine_device(options.torch_device).device
    networks = [network for network in NETWORKS if network.name in options.networks]
    torch.set_num_threads(1)
    learning, learning_bar = compare_learning(networks, gpu, options.cores)
    acting, acting_bar = compare_acting(networks, gpu)
    figures = {"learning": learning, "acting": acting}
    return conclude([learning_bar, acting_bar], figures, options.json)


if __name__ == "__main__":
    sys.exit(main())
