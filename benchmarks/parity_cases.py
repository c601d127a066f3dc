"""The settings and the made-up experience of `parity`. Both sides' Pythons import this."""

from typing import Any

import numpy as np

Case = dict[str, Any]
Arrays = dict[str, np.ndarray]

PROGRESS = 0.25
GRADIENT_STEPS = 5
# Multiples of the sequence length. The agent of the fourth goes on in the fifth.
LENGTHS = [68, 4, 32, 100, 4, 28, 20]
ENDINGS = ["real", "real", "time limit", "horizon", "time limit", "real", "real"]
ROWS = sum(LENGTHS)
MOST_MATES = 3
_MEMORY = {"memory": {"sequence_length": 4, "memory_size": 16}}
_SMALL = {"hidden_units": 32}
_SIGNALS = {
    "curiosity": {"strength": 0.05, "gamma": 0.8, "network_settings": _SMALL},
    "rnd": {"strength": 0.3, "gamma": 0.9, "network_settings": _SMALL | {"normalize": True}},
    "gail": {"strength": 0.5, "demo_path": "made up", "network_settings": {"normalize": True}},
}
_VAIL = {"gail": _SIGNALS["gail"] | {"use_actions": True, "use_vail": True}}


def _case(
    trainer: str,
    sensors: list[int],
    continuous: int,
    branches: list[int],
    network: Case | None = None,
    signals: Case | None = None,
) -> Case:
    hyper: Case = {"batch_size": ROWS, "buffer_size": ROWS, "learning_rate_schedule": "linear"}
    endings = ENDINGS
    if trainer == "sac":
        hyper |= {"tau": 0.1, "init_entcoef": 0.4}
        endings = [ending.replace("time limit", "real") for ending in ENDINGS]
    else:
        hyper |= {"num_epoch": GRADIENT_STEPS, "lambd": 0.9, "epsilon": 0.25, "beta": 0.05}
    settings = {
        "trainer_type": trainer,
        "max_steps": round(ROWS / PROGRESS),
        "hyperparameters": hyper | {"learning_rate": 3e-4},
        "network_settings": {"normalize": True, "hidden_units": 64} | (network or {}),
        "reward_signals": {"extrinsic": {"gamma": 0.97, "strength": 0.7}} | (signals or {}),
    }
    spec = {"sensors": sensors, "continuous": continuous, "branches": branches}
    return spec | {"settings": settings, "endings": endings}


CASES = {
    "PPO, continuous": _case("ppo", [8], 2, []),
    "PPO, masked branches": _case("ppo", [6], 0, [3, 4, 2]),
    "PPO, hybrid, not normalized": _case("ppo", [5, 2], 2, [4], {"normalize": False}),
    "PPO, memory": _case("ppo", [3, 4, 5], 3, [3, 3], _MEMORY),
    "PPO, three signals": _case("ppo", [7], 2, [3, 2], signals=_SIGNALS),
    "PPO, VAIL on actions": _case("ppo", [3, 4], 2, [3], signals=_VAIL),
    "POCA, hybrid": _case("poca", [3, 4], 2, [3, 2]),
    "POCA, memory": _case("poca", [5], 0, [4], _MEMORY),
    "SAC, continuous": _case("sac", [8], 3, []),
    "SAC, masked branches": _case("sac", [6], 0, [3, 4, 2]),
    "SAC, hybrid, memory": _case("sac", [3, 4], 2, [3, 2], _MEMORY),
    "SAC, curiosity": _case("sac", [7], 2, [], signals={"curiosity": _SIGNALS["curiosity"]}),
}


def fixed_noise(shape: tuple[int, ...]) -> np.ndarray:
    """Stands in for every random draw in a loss. Within 0 and 1."""
    return np.random.default_rng(0).random(tuple(shape), np.float32)


def uses_actions(case: Case) -> bool:
    return bool(case["settings"]["reward_signals"].get("gail", {}).get("use_actions"))


def made_up_experience(case: Case, seed: int) -> Arrays:
    """Each column has a part for the rows, their mates, the final observations and the demos."""
    random = np.random.default_rng(seed)
    size = 4 * ROWS
    discrete = np.zeros((size, len(case["branches"])), np.int64)
    forbidden = [np.zeros((size, 0), bool)]
    for branch, choices in enumerate(case["branches"]):
        discrete[:, branch] = random.integers(choices, size=size)
        mask = random.random((size, choices)) < 0.3
        mask[np.arange(size), discrete[:, branch]] = False
        forbidden.append(mask)
    memory = case["settings"]["network_settings"].get("memory", {}).get("memory_size", 0)
    floats = {
        "continuous": random.normal(size=(size, case["continuous"])),
        "reward": random.normal(size=size),
        "group_reward": random.normal(0, 0.2, size=size),
        "memory": random.normal(0, 0.3, size=(size, memory)),
    }
    for index, width in enumerate(case["sensors"]):
        # Heavy tails, so that the normalizer's clipping is reached.
        values = random.standard_t(3, size=(size, width))
        floats[f"sensor {index}"] = values * random.uniform(0.2, 3, width) + random.normal(
            size=width
        )
        # The final observation of the fourth trajectory begins the fifth.
        floats[f"sensor {index}"][2 * ROWS + 3] = floats[f"sensor {index}"][sum(LENGTHS[:4])]
    mates = random.integers(ROWS, 2 * ROWS, (ROWS + len(LENGTHS), MOST_MATES))
    mates[np.arange(MOST_MATES) >= random.integers(MOST_MATES + 1, size=(len(mates), 1))] = -1
    mates[sum(LENGTHS[:6]) - 1, 0] = ROWS  # Outlives the sixth.
    return {name: values.astype(np.float32) for name, values in floats.items()} | {
        "discrete": discrete,
        "action_mask": np.concatenate(forbidden, axis=1),
        "mates": mates[:ROWS],
        "final mates": mates[ROWS:],
        "mates go on": np.arange(len(LENGTHS)) == 5,
    }
