"""Our PPO computes what the official trainer does, and the comparison notices when it does not."""

import copy
from pathlib import Path

import pytest

from benchmarks import ppo_parity
from benchmarks.trainers import official_trainer

CASES = ppo_parity.new_cases(seed=1)


@pytest.fixture(scope="module")
def official(peers: Path) -> dict[str, ppo_parity.Arrays]:
    program = official_trainer(peers).program
    if not program.exists():
        pytest.skip(f"the peer has no trainer; run `install-peers {peers} --trainer`")
    return ppo_parity.run_official(program.with_name("python"), CASES)


def beyond_tolerance(case: ppo_parity.Case, official: ppo_parity.Arrays) -> set[str]:
    found = ppo_parity.differences(case, official)
    return {kind for kind, each in found.items() if not each.relative <= ppo_parity.TOLERANCE}


@pytest.mark.parametrize("name", CASES)
def test_everything_equals_the_official_trainer(
    official: dict[str, ppo_parity.Arrays], name: str
) -> None:
    assert ppo_parity.clipped_share(official[name]) > 0.25
    assert beyond_tolerance(CASES[name], official[name]) == set()


@pytest.mark.parametrize(
    ("hyperparameter", "noticed_in"),
    [
        ("lambd", {"returns", "advantages", "value loss", "gradient"}),
        ("epsilon", {"policy loss", "gradient"}),
        ("beta", {"gradient"}),
        ("learning_rate", {"final"}),
    ],
)
def test_five_percent_more_of_a_hyperparameter_is_noticed(
    official: dict[str, ppo_parity.Arrays], hyperparameter: str, noticed_in: set[str]
) -> None:
    name = "hybrid, three sensors"
    case = copy.deepcopy(CASES[name])
    case["settings"]["hyperparameters"][hyperparameter] *= 1.05
    assert beyond_tolerance(case, official[name]) >= noticed_in


def test_a_time_limit_taken_for_a_real_ending_is_noticed(
    official: dict[str, ppo_parity.Arrays],
) -> None:
    case = CASES["continuous"]
    endings = [ending.replace("time limit", "terminal") for ending in case["endings"]]
    assert "returns" in beyond_tolerance(case | {"endings": endings}, official["continuous"])
