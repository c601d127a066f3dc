"""Our PPO against the official trainer's own code, from the same weights and trajectories.

The official PPOTrainer, in the peer's Python, learns from made-up trajectories with real,
time-limit and time-horizon endings (see official_ppo.py). Ours then does, through `PPO.add` and
`PPO.update`. One minibatch holds the whole buffer, so shuffling does not matter. The old
log-probabilities put about half of the ratios outside the clipping range, and the linear schedules
are a quarter through. Compared are the normalizer, returns, standardized advantages, both losses
and every gradient of the first step, and the weights after five Adam steps. A difference is
relative to the largest official value in its tensor.

Set aside: ML-Agents updates the normalizer with each trajectory and simherd with each rollout, so
with `normalize` each rollout here is one trajectory. ML-Agents reports the policy loss without its
sign. Its 1e-7 inside logarithms, and its value clipping that has no effect, are left in on its
side and have no counterpart on ours.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from mlagents_envs import base_env

from benchmarks.command import Bar, conclude, new_parser, print_table, required_peer
from simherd.learning.batch import Batch
from simherd.learning.ppo import PPO
from simherd.learning.rollout import Episodes, Rollout
from simherd.settings import BehaviorSettings
from simherd.specs import Array

Case = dict[str, Any]
Arrays = Mapping[str, Array]

TOLERANCE = 1e-4
_LENGTHS = [70, 1, 33, 120, 2, 30]
_ENDINGS = ["terminal", "terminal", "time limit", "horizon", "time limit", "terminal"]
_ROWS = sum(_LENGTHS)
_PROGRESS = 0.25

_OUR_NAMES = {
    r"network_body\._body_endoder\.seq_layers\.(\d+)": (
        lambda match: f"body.stack.layers.{int(match[1]) // 2}"
    ),
    r"action_model\._continuous_distribution\.mu": "head.continuous.mean",
    r"action_model\._continuous_distribution\.log_sigma": "head.continuous.log_std",
    r"action_model\._discrete_distribution\.branches\.\d+": "head.discrete.logits",
    r"value_heads\.value_heads": "heads",
    r"network_body\.observation_encoder\.processors\.(\d+)\.normalizer": (
        r"actor.normalizer.sensors.\1"
    ),
    "normalization_steps": "count",
    "running_mean": "mean",
    "running_variance": "squared_deviations",
}


class Difference(NamedTuple):
    absolute: float
    relative: float


def new_case(
    sensors: list[int], continuous: int, branches: list[int], normalize: bool, seed: int
) -> Case:
    hyperparameters = {"batch_size": _ROWS, "buffer_size": _ROWS, "num_epoch": 5, "lambd": 0.9}
    hyperparameters |= {"learning_rate": 3e-4, "epsilon": 0.25, "beta": 0.05}
    hyperparameters |= {
        f"{name}_schedule": "linear" for name in ("learning_rate", "epsilon", "beta")
    }
    settings = {
        "trainer_type": "ppo",
        "max_steps": round(_ROWS / _PROGRESS),
        "hyperparameters": hyperparameters,
        "network_settings": {"normalize": normalize, "hidden_units": 128, "num_layers": 2},
        "reward_signals": {"extrinsic": {"gamma": 0.97, "strength": 0.7}},
    }
    spec = {"sensors": sensors, "continuous": continuous, "branches": branches}
    return spec | {"settings": settings, "lengths": _LENGTHS, "endings": _ENDINGS, "seed": seed}


def new_cases(seed: int) -> dict[str, Case]:
    return {
        "continuous": new_case([8], 2, [], True, seed),
        "masked branches": new_case([6], 0, [3, 4, 2], True, seed),
        "hybrid, three sensors": new_case([3, 4, 5], 3, [3, 3], True, seed),
        "hybrid, not normalized": new_case([5, 2], 2, [4], False, seed),
    }


def run_official(python: Path, cases: Mapping[str, Case]) -> dict[str, Arrays]:
    script = Path(__file__).with_name("official_ppo.py")
    with tempfile.TemporaryDirectory(prefix="benchmark-") as name:
        folder = Path(name)
        (folder / "cases.json").write_text(json.dumps(cases))
        done = subprocess.run([python, "-I", script, folder], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The official trainer failed:\n{done.stderr}")
        return {case: dict(np.load(folder / f"{case}.npz")) for case in cases}


def differences(case: Case, official: Arrays) -> dict[str, Difference]:
    """The largest of each kind."""
    largest = {}
    for kind, ours in _run_ours(case, official).items():
        theirs = (
            _under_our_names(official, kind) if kind not in official else {kind: official[kind]}
        )
        if ours.keys() != theirs.keys():
            raise ValueError(f"{kind}: only one side has {sorted(ours.keys() ^ theirs.keys())}")
        if ours:
            each = [_difference(ours[name], theirs[name]) for name in ours]
            largest[kind] = Difference(*np.max(each, axis=0).tolist())
    return largest


def clipped_share(official: Arrays) -> float:
    return float(np.mean(np.abs(official["ratios"] - 1) > official["epsilon"]))


def _difference(ours: Array, theirs: Array) -> Difference:
    absolute = float(np.abs(ours - theirs.reshape(ours.shape)).max())
    return Difference(absolute, absolute / float(np.abs(theirs).max()))


def _under_our_names(official: Arrays, group: str) -> dict[str, Array]:
    """Its branches come in order, and are stacked into our one layer."""
    parts: dict[str, list[Array]] = {}
    for key, values in official.items():
        if key.startswith(f"{group}/"):
            name = key.removeprefix(f"{group}/")
            for theirs, ours in _OUR_NAMES.items():
                name = re.sub(theirs, ours, name)
            parts.setdefault(name, []).append(np.atleast_1d(values))
    return {name: np.concatenate(each) for name, each in parts.items()}


def _new_learner(case: Case, official: Arrays) -> PPO:
    sensors = [
        base_env.ObservationSpec(
            (size,), (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT, ""
        )
        for size in case["sensors"]
    ]
    actions = base_env.ActionSpec(case["continuous"], tuple(case["branches"]))
    settings = BehaviorSettings.model_validate(case["settings"])
    learner = PPO(base_env.BehaviorSpec(sensors, actions), settings, 0, torch.device("cpu"))
    initial = _under_our_names(official, "initial")
    for name, parameter in learner.networks.named_parameters():
        parameter.data.copy_(torch.from_numpy(initial[name]).view_as(parameter))
    return learner


def _rollout(case: Case, official: Arrays, first: int, end: int) -> Rollout:
    """Of the trajectories from `first` up to `end`."""
    rows = slice(sum(case["lengths"][:first]), sum(case["lengths"][:end]))
    sensors = range(len(case["sensors"]))
    given = ("forbidden", "continuous", "discrete", "log_probs", "reward", "group_reward")
    zeros = np.zeros(rows.stop - rows.start, np.int64)
    return Rollout(
        observations=[official[f"sensor {index}"][rows] for index in sensors],
        final_observations=[official[f"final sensor {index}"][first:end] for index in sensors],
        lengths=np.array(case["lengths"][first:end]),
        terminated=np.array(case["endings"][first:end]) == "terminal",
        episodes=Episodes(*[zeros[:0]] * 4),
        **{name: official[name][rows] for name in given},
        **dict.fromkeys(("entropy", "team", "group", "policy_version"), zeros),
    )


def _run_ours(case: Case, official: Arrays) -> dict[str, dict[str, Array]]:
    learner = _new_learner(case, official)
    count = len(case["lengths"])
    per_rollout = 1 if case["settings"]["network_settings"]["normalize"] else count
    for first in range(0, count, per_rollout):
        learner.add(_rollout(case, official, first, first + per_rollout))

    parameters = dict(learner.networks.named_parameters())
    seen: dict[str, dict[str, Array]] = {}
    compute_gradients = learner.compute_gradients

    def watched(batch: Batch, epsilon: float, beta: float) -> Any:
        policy_loss, value_loss = compute_gradients(batch, epsilon, beta)
        if not seen:
            returns = _copied(batch.returns).ravel()
            order = returns.argsort()
            single = {
                "returns": returns[order],
                "advantages": _copied(batch.advantages).ravel()[order],
                "policy loss": np.abs(_copied(policy_loss)),
                "value loss": _copied(value_loss),
            }
            seen.update({kind: {kind: values} for kind, values in single.items()})
            seen["gradient"] = {name: _copied(each.grad) for name, each in parameters.items()}
        return policy_loss, value_loss

    with mock.patch.object(learner, "compute_gradients", watched):
        learner.update(_PROGRESS, should_stop=lambda: False)
    if not seen:
        raise RuntimeError("PPO.update did not call compute_gradients")
    state = learner.networks.state_dict()
    return {
        "normalizer": {name: _copied(state[name]) for name in state if ".normalizer." in name},
        **seen,
        "final": {name: _copied(each) for name, each in parameters.items()},
    }


def _copied(values: Any) -> Array:
    return np.array(torch.as_tensor(values).detach().numpy())


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("ppo_parity", __doc__)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(argv)
    python = required_peer(parser, options.peer).program.with_name("python")

    cases = new_cases(options.seed)
    official = run_official(python, cases)
    found = {name: differences(case, official[name]) for name, case in cases.items()}
    kinds = list(dict.fromkeys(kind for each in found.values() for kind in each))
    titles = {"gradient": "gradients", "final": "weights after Adam"}
    rows = [
        [
            titles.get(kind, kind),
            *("{1:.1e} ({0:.1e})".format(*d[kind]) if kind in d else "-" for d in found.values()),
        ]
        for kind in kinds
    ]
    rows.append(["ratios clipped", *(f"{clipped_share(official[name]):.0%}" for name in cases)])
    print_table(["Largest relative (absolute) difference", *cases], rows)
    bars = []
    for kind in kinds:
        worst = float(np.max([each[kind].relative for each in found.values() if kind in each]))
        bars.append(
            Bar(
                titles.get(kind, kind),
                f"{worst:.1e}",
                f"at most {TOLERANCE:.0e}",
                worst <= TOLERANCE,
            )
        )
    figures = {
        name: {kind: d._asdict() for kind, d in each.items()} for name, each in found.items()
    }
    return conclude(bars, {"differences": figures}, options.json)


if __name__ == "__main__":
    sys.exit(main())
