"""The official side of `ppo_parity`. Runs in the peer's Python: `official_ppo.py FOLDER`.

For each case in FOLDER/cases.json, makes up weights and trajectories, lets the real PPOTrainer
learn from them, and writes what went in and what came out to FOLDER/<case>.npz.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.torch_utils import torch
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.buffer import AgentBuffer, BufferKey, RewardSignalUtil
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.torch_entities.agent_action import AgentAction
from mlagents.trainers.trajectory import AgentExperience, ObsUtil, Trajectory
from mlagents_envs import base_env

Arrays = dict[str, np.ndarray]

_BEHAVIOR = "Parity"
_LOG_RATIO_SPREAD = 0.3
_WEIGHT_NOISE = 0.05


def new_trainer(case: dict[str, Any], folder: Path) -> PPOTrainer:
    plain = (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT
    sensors = [base_env.ObservationSpec((size,), *plain, "") for size in case["sensors"]]
    actions = base_env.ActionSpec(case["continuous"], tuple(case["branches"]))
    options = RunOptions.from_dict({"behaviors": {_BEHAVIOR: case["settings"]}})
    trainer = PPOTrainer(_BEHAVIOR, 10, options.behaviors[_BEHAVIOR], True, False, 0, str(folder))
    name = BehaviorIdentifiers.from_name_behavior_id(_BEHAVIOR)
    trainer.add_policy(name, trainer.create_policy(name, base_env.BehaviorSpec(sensors, actions)))
    for parameter in parameters_of(trainer).values():  # Zero biases would hide mistakes.
        parameter.data += _WEIGHT_NOISE * torch.randn_like(parameter)
    return trainer


def parameters_of(trainer: PPOTrainer) -> dict[str, torch.Tensor]:
    networks = {"actor": trainer.policy.actor, "critic": trainer.optimizer.critic}
    return {
        f"{role}.{name}": parameter
        for role, network in networks.items()
        for name, parameter in network.named_parameters()
        if parameter.requires_grad
    }


def copied(group: str, tensors: dict[str, torch.Tensor]) -> Arrays:
    return {f"{group}/{name}": tensor.detach().numpy().copy() for name, tensor in tensors.items()}


def made_up_experience(case: dict[str, Any], random: np.random.Generator) -> Arrays:
    rows, trajectories = sum(case["lengths"]), len(case["lengths"])
    discrete = np.zeros((rows, len(case["branches"])), np.int64)
    forbidden = [np.zeros((rows, 0), bool)]
    for branch, size in enumerate(case["branches"]):
        discrete[:, branch] = random.integers(size, size=rows)
        mask = random.random((rows, size)) < 0.3
        mask[np.arange(rows), discrete[:, branch]] = False
        forbidden.append(mask)
    floats = {
        "continuous": random.normal(size=(rows, case["continuous"])),
        "reward": random.normal(size=rows),
        "group_reward": random.normal(0, 0.2, size=rows),
    }
    for index, size in enumerate(case["sensors"]):
        # Heavy tails, so that the normalizer's clipping is reached.
        values = random.standard_t(3, size=(rows + trajectories, size))
        values = values * random.uniform(0.2, 3, size) + random.normal(size=size)
        floats[f"sensor {index}"], floats[f"final sensor {index}"] = np.split(values, [rows])
    experience = {name: values.astype(np.float32) for name, values in floats.items()}
    return experience | {"discrete": discrete, "forbidden": np.concatenate(forbidden, axis=1)}


def trajectory_of(case: dict[str, Any], experience: Arrays, index: int) -> Trajectory:
    sensors, ending = range(len(case["sensors"])), case["endings"][index]
    first, end = sum(case["lengths"][:index]), sum(case["lengths"][: index + 1])
    steps = []
    for row in range(first, end):
        action, unknown_yet = base_env.ActionTuple(), LogProbsTuple()
        action._continuous, action._discrete = (
            experience[k][row] for k in ("continuous", "discrete")
        )
        unknown_yet._continuous = np.zeros(case["continuous"], np.float32)
        unknown_yet._discrete = np.zeros(len(case["branches"]), np.float32)
        steps.append(
            AgentExperience(
                obs=[experience[f"sensor {sensor}"][row] for sensor in sensors],
                reward=experience["reward"][row],
                done=row == end - 1 and ending != "horizon",
                interrupted=row == end - 1 and ending == "time limit",
                action=action,
                action_probs=unknown_yet,
                action_mask=[experience["forbidden"][row]] if case["branches"] else None,
                prev_action=np.zeros(len(case["branches"])),
                memory=None,
                group_status=[],
                group_reward=experience["group_reward"][row],
            )
        )
    final = [experience[f"final sensor {sensor}"][index] for sensor in sensors]
    return Trajectory(steps, final, [], f"agent {index}", _BEHAVIOR)


def set_old_log_probs(trainer: PPOTrainer, random: np.random.Generator) -> Arrays:
    """As if another policy had acted, so that many ratios lie outside the clipping range."""
    buffer, spec = trainer.update_buffer, trainer.policy.behavior_spec
    observations = ObsUtil.from_buffer(buffer, len(spec.observation_specs))
    stats = trainer.policy.actor.get_stats(
        [torch.as_tensor(np.array(sensor)) for sensor in observations],
        AgentAction.from_buffer(buffer),
        masks=torch.as_tensor(np.array(buffer[BufferKey.ACTION_MASK], np.float32)),
    )
    current = stats["log_probs"].flatten().detach().numpy()
    log_ratios = random.normal(0, _LOG_RATIO_SPREAD, current.shape).astype(np.float32)
    old = current - log_ratios
    continuous, discrete = np.split(old, [spec.action_spec.continuous_size], axis=1)
    buffer[BufferKey.CONTINUOUS_LOG_PROBS].set(list(continuous))
    buffer[BufferKey.DISCRETE_LOG_PROBS].set(list(discrete))
    return {"log_probs": old, "ratios": np.exp(log_ratios)}


def watched_update(trainer: PPOTrainer) -> Arrays:
    """The trainer's own update. What it shuffles is put in the order of the returns."""
    seen: Arrays = {}
    official_step = trainer.optimizer.update

    def step(batch: AgentBuffer, sequences: int) -> dict[str, float]:
        stats = official_step(batch, sequences)
        if not seen:
            returns = np.array(batch[RewardSignalUtil.returns_key("extrinsic")])
            order = returns.argsort()
            seen["returns"] = returns[order]
            seen["advantages"] = np.array(batch[BufferKey.ADVANTAGES])[order]
            seen["policy loss"] = np.array(stats["Losses/Policy Loss"])
            seen["value loss"] = np.array(stats["Losses/Value Loss"])
            seen["epsilon"] = np.array(stats["Policy/Epsilon"])
            seen.update(copied("gradient", {n: p.grad for n, p in parameters_of(trainer).items()}))
        return stats

    trainer.optimizer.update = step
    trainer._update_policy()
    return seen


def run_case(case: dict[str, Any], folder: Path) -> Arrays:
    torch.manual_seed(case["seed"])
    np.random.seed(case["seed"])
    random = np.random.default_rng(case["seed"])
    trainer = new_trainer(case, folder)
    experience = made_up_experience(case, random)
    record = experience | copied("initial", parameters_of(trainer))
    for index in range(len(case["lengths"])):
        trainer._process_trajectory(trajectory_of(case, experience, index))
    record |= set_old_log_probs(trainer, random)
    record |= watched_update(trainer)
    record |= copied("normalizer", dict(trainer.policy.actor.named_buffers()))
    return record | copied("final", parameters_of(trainer))


def main(folder: Path) -> None:
    register_trainer_plugins()
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        np.savez(folder / f"{name}.npz", **run_case(case, folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
