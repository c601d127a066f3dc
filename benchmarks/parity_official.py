"""The official side of `parity`. Runs in the peer's Python: `parity_official.py FOLDER SEED`.

For each case, lets the real trainer learn from made-up trajectories, and writes what went in and
what came out to FOLDER/<case>.pt. Weights and gradients are laid out as in its checkpoints.
"""

import copy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.torch_utils import torch
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.buffer import AgentBuffer, BufferKey, RewardSignalUtil
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.torch_entities.agent_action import AgentAction
from mlagents.trainers.torch_entities.components.reward_providers import gail_reward_provider
from mlagents.trainers.trajectory import AgentExperience, AgentStatus, ObsUtil, Trajectory
from mlagents_envs import base_env
from parity_cases import (
    CASES,
    GRADIENT_STEPS,
    LENGTHS,
    ROWS,
    Arrays,
    Case,
    fixed_noise,
    made_up_experience,
    uses_actions,
)

_BEHAVIOR = "Parity"
_LOG_RATIO_SPREAD = 0.3
_WEIGHT_NOISE = 0.05
_TRAINERS, _ = register_trainer_plugins()


def new_trainer(case: Case, experience: Arrays, folder: Path) -> Any:
    plain = (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT
    sensors = [base_env.ObservationSpec((size,), *plain, "") for size in case["sensors"]]
    actions = base_env.ActionSpec(case["continuous"], tuple(case["branches"]))
    options = RunOptions.from_dict({"behaviors": {_BEHAVIOR: copy.deepcopy(case["settings"])}})
    kind = _TRAINERS[case["settings"]["trainer_type"]]
    trainer = kind(_BEHAVIOR, 10, options.behaviors[_BEHAVIOR], True, False, 0, str(folder))
    name = BehaviorIdentifiers.from_name_behavior_id(_BEHAVIOR)
    steps = [step_of(case, experience, row) for row in range(3 * ROWS, 4 * ROWS)]
    demos = Trajectory(steps, steps[0].obs, [], "expert", _BEHAVIOR).to_agentbuffer()
    demos.sample_mini_batch = lambda *_: demos
    with mock.patch.object(gail_reward_provider, "demo_to_buffer", return_value=(None, demos)):
        policy = trainer.create_policy(name, base_env.BehaviorSpec(sensors, actions))
        trainer.add_policy(name, policy)
    for network in networks_of(trainer).values():  # Zero biases would hide mistakes.
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data += _WEIGHT_NOISE * torch.randn_like(parameter)
    for signal in trainer.optimizer.reward_signals.values():
        signal._has_updated_once = True
    if curiosity := networks_of(trainer).get("Module:Curiosity"):
        curiosity.EPSILON = 0.0
    if uses_actions(case):
        networks_of(trainer)["Module:GAIL"].gradient_penalty_weight = 0.0
    return trainer


def networks_of(trainer: Any) -> dict[str, torch.nn.Module]:
    modules = {"Policy": trainer.policy.actor, **trainer.optimizer.get_modules()}
    return {name: each for name, each in modules.items() if isinstance(each, torch.nn.Module)}


def weights_of(trainer: Any) -> dict[str, Any]:
    return {name: copy.deepcopy(each.state_dict()) for name, each in networks_of(trainer).items()}


def gradients_of(trainer: Any) -> dict[str, Any]:
    return {
        name: {key: p.grad.clone() for key, p in each.named_parameters() if p.grad is not None}
        for name, each in networks_of(trainer).items()
    }


def observations_of(case: Case, experience: Arrays, row: int) -> list[np.ndarray]:
    return [experience[f"sensor {sensor}"][row] for sensor in range(len(case["sensors"]))]


def action_of(experience: Arrays, row: int) -> base_env.ActionTuple:
    action = base_env.ActionTuple()
    action._continuous = experience["continuous"][row]
    action._discrete = experience["discrete"][row]
    return action


def step_of(case: Case, experience: Arrays, row: int) -> AgentExperience:
    unknown_yet = LogProbsTuple()
    unknown_yet._continuous = np.zeros(case["continuous"], np.float32)
    unknown_yet._discrete = np.zeros(len(case["branches"]), np.float32)
    return AgentExperience(
        obs=observations_of(case, experience, row),
        reward=experience["reward"][row],
        done=False,
        interrupted=False,
        action=action_of(experience, row),
        action_probs=unknown_yet,
        action_mask=[experience["action_mask"][row]] if case["branches"] else None,
        prev_action=np.zeros(len(case["branches"])),
        memory=experience["memory"][row] if experience["memory"].size else None,
        group_status=[],
        group_reward=experience["group_reward"][row],
    )


def trajectory_of(case: Case, experience: Arrays, index: int) -> Trajectory:
    ending, rows = case["endings"][index], range(sum(LENGTHS[:index]), sum(LENGTHS[: index + 1]))
    steps = [step_of(case, experience, row) for row in rows]
    steps[-1] = steps[-1]._replace(done=ending != "horizon", interrupted=ending == "time limit")
    final_mates = []
    if case["settings"]["trainer_type"] == "poca":
        is_done = not experience["mates go on"][index]
        for row in rows:
            steps[row - rows.start].group_status.extend(
                AgentStatus(
                    observations_of(case, experience, mate),
                    experience["reward"][mate],
                    action_of(experience, mate),
                    is_done,
                )
                for mate in experience["mates"][row]
                if mate >= 0
            )
        mates = experience["final mates"][index]
        final_mates = [observations_of(case, experience, mate) for mate in mates if mate >= 0]
    final = observations_of(case, experience, 2 * ROWS + index)
    return Trajectory(steps, final, final_mates, f"agent {index}", _BEHAVIOR)


def set_old_log_probs(trainer: Any, experience: Arrays, seed: int) -> Arrays:
    """As if another policy had acted, so that many ratios lie outside the clipping range."""
    buffer, policy = trainer.update_buffer, trainer.policy
    observations = ObsUtil.from_buffer(buffer, len(policy.behavior_spec.observation_specs))
    stats = policy.actor.get_stats(
        [torch.as_tensor(np.array(sensor)) for sensor in observations],
        AgentAction.from_buffer(buffer),
        masks=torch.as_tensor(np.array(buffer[BufferKey.ACTION_MASK], np.float32)),
        memories=torch.as_tensor(experience["memory"][None, : ROWS : policy.sequence_length]),
        sequence_length=policy.sequence_length,
    )
    current = stats["log_probs"].flatten().detach().numpy()
    log_ratios = np.random.default_rng(seed).normal(0, _LOG_RATIO_SPREAD, current.shape)
    old = current - log_ratios.astype(np.float32)
    continuous, discrete = np.split(old, [policy.behavior_spec.action_spec.continuous_size], axis=1)
    buffer[BufferKey.CONTINUOUS_LOG_PROBS].set(list(continuous))
    buffer[BufferKey.DISCRETE_LOG_PROBS].set(list(discrete))
    return {"log_probs": old}


def on_policy_update(trainer: Any) -> dict[str, Any]:
    """The trainer's own, watched at its first gradient step."""
    seen: dict[str, Any] = {}
    optimizer, buffer = trainer.optimizer, trainer.update_buffer
    official_step, signals_step = optimizer.update, optimizer.update_reward_signals
    for kind, key in (
        ("rewards", RewardSignalUtil.rewards_key),
        ("returns", RewardSignalUtil.returns_key),
    ):
        seen[kind] = np.stack([np.ravel(buffer[key(name)]) for name in optimizer.reward_signals], 1)

    def step(batch: AgentBuffer, sequences: int) -> dict[str, float]:
        stats = official_step(batch, sequences) | signals_step(batch)
        if "losses" not in seen:
            seen.update(losses=stats, gradients=gradients_of(trainer))
            seen["advantages"] = np.array(batch[BufferKey.ADVANTAGES])
        return stats

    optimizer.update, optimizer.update_reward_signals = step, lambda batch: {}
    buffer.shuffle = lambda **_: None
    trainer._update_policy()
    return seen


def sac_update(trainer: Any, case: Case) -> dict[str, Any]:
    optimizer, buffer = trainer.optimizer, trainer.update_buffer
    for name, signal in optimizer.reward_signals.items():
        buffer[RewardSignalUtil.rewards_key(name)] = signal.evaluate(buffer) * signal.strength
    if case["continuous"] and case["branches"]:
        value_loss = optimizer.sac_value_loss
        optimizer.sac_value_loss = lambda log_probs, *others: value_loss(
            log_probs._replace(continuous_tensor=-log_probs.continuous_tensor), *others
        )
    sequences = ROWS // trainer.policy.sequence_length
    seen = {"losses": optimizer.update(buffer, sequences), "gradients": gradients_of(trainer)}
    for _ in range(GRADIENT_STEPS - 1):
        optimizer.update(buffer, sequences)
    weights = optimizer._log_ent_coef
    return seen | {"entropy weights": torch.cat([weights.continuous, weights.discrete]).detach()}


def run_case(case: Case, seed: int, folder: Path) -> dict[str, Any]:
    torch.manual_seed(seed)
    experience = made_up_experience(case, seed)
    trainer = new_trainer(case, experience, folder)
    record: dict[str, Any] = {"initial": weights_of(trainer)}
    for index in range(len(LENGTHS)):
        if case["endings"][index - 1] != "horizon":
            for name in ("critic", "value", "baseline"):
                getattr(trainer.optimizer, f"{name}_memory_dict", {}).clear()
        trainer._process_trajectory(trajectory_of(case, experience, index))
    with (
        mock.patch("torch.rand", lambda shape: torch.as_tensor(fixed_noise(shape))),
        mock.patch("torch.randn_like", lambda like: torch.as_tensor(fixed_noise(like.shape))),
    ):
        if case["settings"]["trainer_type"] == "sac":
            record |= sac_update(trainer, case)
        else:
            record |= set_old_log_probs(trainer, experience, seed) | on_policy_update(trainer)
    record["losses"] = {tag: float(value) for tag, value in record["losses"].items()}
    tensors = {k: torch.as_tensor(v) for k, v in record.items() if isinstance(v, np.ndarray)}
    return record | tensors | {"weights": weights_of(trainer)}


if __name__ == "__main__":
    folder, seed = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    for name, case in CASES.items():
        torch.save(run_case(case, seed, folder), folder / f"{name}.pt")
