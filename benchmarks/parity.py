"""Our algorithms against the official trainer's own code, from the same weights and trajectories.

The official PPO, POCA and SAC trainers, in the peer's Python, learn from made-up trajectories with
real, time-limit and time-horizon endings, groups of 1 to 4, and one member that leaves early. Ours
then do. One minibatch holds the whole buffer, random draws in the losses are fixed, about half of
the probability ratios lie outside the clipping range, and the schedules are a quarter through.
Compared are each signal's rewards, returns, standardized advantages, every loss and gradient of
the first step, and all weights and normalizers after five steps. A difference is relative to the
largest official value in its tensor.

Set aside, as docs/migrating.md explains: each rollout is one trajectory; sequences have no padding;
the official critics' memory is cleared between agents; its SAC meets no time limit, and has the
sign of its hybrid value target corrected; its curiosity has no 1e-10 inside the logarithm; and
GAIL's slope penalty is compared on one sensor only.
"""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from mlagents_envs import base_env
from torch import Tensor

from benchmarks.command import Bar, conclude, new_parser, print_table, required_peer
from benchmarks.parity_cases import (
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
from simherd.algorithms.base import Algorithm
from simherd.algorithms.on_policy import OnPolicyAlgorithm
from simherd.algorithms.rewards import gail
from simherd.algorithms.sac import SAC
from simherd.algorithms.stats import UpdateStats
from simherd.checkpoints.mlagents_checkpoint import weights_of
from simherd.networks.gaussians import ACTION_RANGE
from simherd.registries import ALGORITHMS
from simherd.rollouts.batches import Demonstrations, Transitions
from simherd.rollouts.rollout import Episodes, Groupmates, Rollout
from simherd.settings import BehaviorSettings

Record = dict[str, Any]

TOLERANCE = 1e-4
KINDS = ("rewards", "returns", "advantages", "losses", "gradients", "weights", "entropy weights")
_CPU = torch.device("cpu")


def run_official(python: Path, seed: int) -> dict[str, Record]:
    script = Path(__file__).with_name("parity_official.py")
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        command = [python, "-EB", script, folder, str(seed)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The official trainer failed:\n{done.stderr}")
        return {case: torch.load(Path(folder, f"{case}.pt")) for case in CASES}


def differences(case: Case, official: Record, seed: int) -> dict[str, float]:
    """The largest of each kind."""
    theirs = official | {kind: weights_of(official[kind]) for kind in ("gradients", "weights")}
    theirs["gradients"].pop("signals.curiosity.has_learned", None)
    theirs["losses"] = {tag: each for tag, each in theirs["losses"].items() if _is_loss(tag)}
    ours, largest = _run_ours(case, official, seed), {}
    for kind in (kind for kind in KINDS if kind in official):
        pairs = {kind: (ours[kind], theirs[kind])}
        if isinstance(theirs[kind], dict):
            # Softmax cancels the bias of attention's keys, so its gradient is only rounding.
            names = (name for name in theirs[kind] if not name.endswith("key.bias"))
            pairs = {name: (ours[kind][name], theirs[kind][name]) for name in names}
        largest[kind] = float(np.max([_difference(*pair) for pair in pairs.values()]))
    return largest


def _is_loss(tag: str) -> bool:
    return tag.startswith("Losses/") or "GAIL" in tag


def _difference(ours: Any, theirs: Any) -> float:
    ours, theirs = (torch.as_tensor(each).detach().double().flatten() for each in (ours, theirs))
    return float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30))


def _new_algorithm(case: Case, official: Record, experience: Arrays) -> Algorithm:
    plain = (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT
    sensors = [base_env.ObservationSpec((size,), *plain, "") for size in case["sensors"]]
    actions = base_env.ActionSpec(case["continuous"], tuple(case["branches"]))
    settings = BehaviorSettings.model_validate(case["settings"])
    expert = {name: torch.from_numpy(column[3 * ROWS :]) for name, column in experience.items()}
    never = torch.zeros(ROWS, dtype=torch.bool)
    demos = Transitions(
        observations=_observations(case, expert, slice(None)),
        next_observations=[],
        action_mask=expert["action_mask"],
        continuous=expert["continuous"] / ACTION_RANGE,
        discrete=expert["discrete"],
        reward=expert["reward"],
        ended=never,
        terminated=never,
    )
    algorithm = ALGORITHMS[settings.trainer_type](
        spec=base_env.BehaviorSpec(sensors, actions),
        settings=settings,
        seed=0,
        device=_CPU,
        demos={"made up": Demonstrations(demos, np.array([ROWS]))},
    )
    initial = weights_of(official["initial"])
    needed = {key for key in algorithm.networks.state_dict() if not key.startswith("entropy.")}
    if needed != initial.keys():
        raise ValueError(f"only one side has {sorted(needed ^ initial.keys())}")
    algorithm.load(initial, {})
    return algorithm


def _observations(case: Case, columns: Mapping[str, Any], rows: slice) -> list[Any]:
    return [columns[f"sensor {index}"][rows] for index in range(len(case["sensors"]))]


def _rollout(case: Case, experience: Arrays, index: int) -> Rollout:
    rows, one = slice(sum(LENGTHS[:index]), sum(LENGTHS[: index + 1])), slice(index, index + 1)
    ending, zeros = case["endings"][index], np.zeros(LENGTHS[index], np.int64)
    given = ("action_mask", "continuous", "discrete", "log_probs", "reward", "group_reward")
    of_rows, memory = experience["mates"][rows], experience["memory"][rows]
    mates = Groupmates(
        _observations(case, experience, slice(None)),
        experience["continuous"],
        experience["discrete"],
        of_rows,
        experience["final mates"][one],
        (experience["reward"][of_rows] * (of_rows >= 0)).sum(1),
        experience["mates go on"][one],
    )
    return Rollout(
        observations=_observations(case, experience, rows),
        final_observations=_observations(case, experience, slice(2 * ROWS + index, None, 2 * ROWS)),
        lengths=np.array(LENGTHS[one]),
        terminated=np.array([ending == "real"]),
        agent=zeros[:1],
        begins=np.array([case["endings"][index - 1] != "horizon"]),
        continues=np.array([ending == "horizon"]),
        episodes=Episodes(*[np.array(LENGTHS[one] * (ending != "horizon"), np.intp)] * 4),
        memory=memory if memory.size else None,
        final_memory=memory[:1] if memory.size else None,
        mates=mates,
        **{name: experience[name][rows] for name in given},
        **dict.fromkeys(("entropy", "team", "group", "policy_version"), zeros),
    )


def _run_ours(case: Case, official: Record, seed: int) -> Record:
    experience = made_up_experience(case, seed)
    experience["log_probs"] = np.asarray(official.get("log_probs", torch.zeros(ROWS, 0)))
    algorithm = _new_algorithm(case, official, experience)
    absorbed = [algorithm.add(_rollout(case, experience, index)) for index in range(len(LENGTHS))]
    rewards = np.concatenate([np.stack(list(each.rewards.values()), 1) for each in absorbed])

    def noise(shape: tuple[int, ...], **_: object) -> Tensor:
        return torch.from_numpy(fixed_noise(shape))

    with (
        mock.patch.multiple(torch, rand=noise, randn=noise),
        mock.patch("torch.randperm", lambda count, **_: torch.arange(count)),
        mock.patch("torch.randint", lambda _, shape, **__: torch.arange(*shape)),
        mock.patch.object(gail, "_PENALTY_WEIGHT", gail._PENALTY_WEIGHT * (not uses_actions(case))),
    ):
        seen = (
            _sac_update(algorithm) if isinstance(algorithm, SAC) else _on_policy_update(algorithm)
        )
    return seen | {"rewards": rewards, "weights": algorithm.networks.state_dict()}


def _gradients(algorithm: Algorithm) -> dict[str, Tensor]:
    pairs = algorithm.networks.named_parameters()
    return {name: each.grad.clone() for name, each in pairs if each.grad is not None}


def _on_policy_update(algorithm: Algorithm) -> Record:
    """The algorithm's own, watched at the first step of the policy, and of the signals."""
    assert isinstance(algorithm, OnPolicyAlgorithm)
    seen: Record = {}
    compute_gradients, learn = algorithm.compute_gradients, algorithm.signals.learn

    def policy_step(batch: Any, epsilon: float, beta: float) -> dict[str, Tensor]:
        losses = compute_gradients(batch, epsilon, beta)
        if not seen:
            seen.update(returns=batch.returns, advantages=batch.advantages, losses=dict(losses))
            seen["gradients"] = _gradients(algorithm)
        return losses

    def signals_step(batch: Transitions, _: UpdateStats, *others: Any) -> None:
        learn(batch, stats := UpdateStats(), *others)
        if seen.setdefault("signals", stats) is stats:
            seen["losses"] |= stats.means()
            seen["gradients"] |= {k: g for k, g in _gradients(algorithm).items() if "signals." in k}

    with (
        mock.patch.object(algorithm, "compute_gradients", policy_step),
        mock.patch.object(algorithm.signals, "learn", signals_step),
    ):
        algorithm.update(ROWS, should_stop=lambda: False)
    return seen


def _sac_update(algorithm: SAC) -> Record:
    seen: Record = {}
    for _ in range(GRADIENT_STEPS):
        losses = algorithm.gradient_step(
            algorithm.replay.sample(ROWS, torch.Generator(), _CPU), ROWS
        )
        seen = seen or {"losses": losses, "gradients": _gradients(algorithm)}
    weights = algorithm.entropy
    return seen | {"entropy weights": torch.cat([weights.continuous, weights.discrete])}


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("parity", __doc__)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(argv)
    python = required_peer(parser, options.peer).program.with_name("python")

    official = run_official(python, options.seed)
    found = {name: differences(case, official[name], options.seed) for name, case in CASES.items()}
    print_table(
        ["Largest relative difference", *KINDS],
        [[name, *(f"{d[k]:.1e}" if k in d else "-" for k in KINDS)] for name, d in found.items()],
    )
    bars = []
    for kind in KINDS:
        worst = float(np.max([each[kind] for each in found.values() if kind in each]))
        bars.append(Bar(kind, f"{worst:.1e}", f"at most {TOLERANCE:.0e}", worst <= TOLERANCE))
    return conclude(bars, {"differences": found}, options.json)


if __name__ == "__main__":
    sys.exit(main())
