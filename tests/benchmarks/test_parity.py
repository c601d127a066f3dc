"""We compute what the official trainer does, and the comparison notices when we do not."""

import copy

import pytest

from benchmarks import parity
from benchmarks.parity_cases import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def official(official_trainer):
    return parity.run_official(official_trainer.with_name("python"), seed=1)


def beyond_tolerance(case, official):
    found = parity.differences(case, official, seed=1)
    return {kind for kind, difference in found.items() if not difference <= parity.TOLERANCE}


@pytest.mark.parametrize("name", CASES)
def test_everything_equals_the_official_trainer(official, name):
    assert beyond_tolerance(CASES[name], official[name]) == set()


@pytest.mark.parametrize(
    ("name", "hyperparameter", "noticed_in"),
    [
        ("PPO, memory", "lambd", {"returns", "advantages", "losses", "gradients"}),
        ("PPO, memory", "epsilon", {"losses", "gradients"}),
        ("POCA, hybrid", "beta", {"gradients"}),
        ("PPO, memory", "learning_rate", {"weights"}),
        ("SAC, continuous", "init_entcoef", {"losses", "gradients", "entropy weights"}),
        ("SAC, continuous", "tau", {"weights"}),
    ],
)
def test_five_percent_more_of_a_hyperparameter_is_noticed(
    official, name, hyperparameter, noticed_in
):
    case = copy.deepcopy(CASES[name])
    case["settings"]["hyperparameters"][hyperparameter] *= 1.05
    assert beyond_tolerance(case, official[name]) >= noticed_in


def test_a_time_limit_taken_for_a_real_ending_is_noticed(official):
    case = CASES["PPO, continuous"]
    endings = [ending.replace("time limit", "real") for ending in case["endings"]]
    assert "returns" in beyond_tolerance(case | {"endings": endings}, official["PPO, continuous"])
