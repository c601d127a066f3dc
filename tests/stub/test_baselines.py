import json

import pytest

from unity_stub import baselines


@pytest.mark.parametrize(
    ("scene", "thresholds"),
    [
        ("balance", {"3DBall": 18.08}),
        ("corridor", {"Corridor": 0.77}),
        ("harbor", {"Tug": 1.44, "Crane": 0.80}),
    ],
)
def test_experts_beat_random_play_and_set_the_documented_thresholds(scene, thresholds):
    measured = baselines.measure(scene, episodes=100, seed=3)
    assert all(baseline.expert > baseline.random + 0.5 for baseline in measured.values())
    solved = {name: baseline.solved for name, baseline in measured.items()}
    assert solved == pytest.approx(thresholds, rel=0.05)


def test_the_command_prints_json(capsys):
    baselines.main(["corridor", "--json", "--episodes", "20"])
    figures = json.loads(capsys.readouterr().out)["corridor"]["Corridor"]
    assert figures["solved"] == pytest.approx(0.1 * figures["random"] + 0.9 * figures["expert"])
