import json
import random
import shutil

import numpy as np
import pytest
from mlagents_envs.base_env import DecisionSteps, TerminalSteps

from simherd import Event, EventKind
from simherd.cli.evaluation.figures import Episode, EpisodeSample
from simherd.cli.evaluation.play import Team
from simherd.networks.export import serialize_actor
from simherd.reporting.estimates import estimate
from simherd.unity_models.model import Model
from tests.learning.builders import ACTIONS, new_algorithm, spec_of
from tests.support import free_ports
from tests.training.runs import Project, snapshot


def figures_of(simherd, *words):
    code, output, errors = simherd("eval", "--json", "--base-port", free_ports(2), *words)
    assert code == 0, errors
    return json.loads(output)


def play(sample, agents, length_of):
    """Each step pays 1."""
    lengths, ends, now = {}, {}, 0
    while not sample.is_complete:
        for agent in [agent for agent, end in ends.items() if end == now]:
            sample.end(agent, Episode(lengths[agent], 0, lengths[agent]))
            del ends[agent]
        beginning = [agent for agent in agents if agent not in ends]
        for agent in beginning:
            lengths[agent] = length_of(agent)
            ends[agent] = now + lengths[agent]
        sample.begin(beginning, playing=len(agents))
        now += 1
    return [episode.reward for episode in sample.finished]


def test_short_episodes_are_not_favoured():
    coin, agents = random.Random(0), range(200)
    assert 45 < estimate(play(EpisodeSample(400), agents, lambda _: coin.choice([1, 99]))).mean < 55
    always_short_or_long = play(EpisodeSample(10), agents[:2], lambda agent: 1 + 98 * agent)
    assert sorted(always_short_or_long) == [1] * 5 + [99] * 5


def test_the_interval_is_students():
    assert estimate([1, 2, 3, 4, 5]).ci95 == pytest.approx((3 - 1.963, 3 + 1.963), abs=0.01)
    assert estimate([0, 2]).ci95 == pytest.approx((1 - 12.706, 1 + 12.706), abs=1e-3)
    assert estimate([7]) == (7, None, None, 7, 7)


def test_a_run_and_its_file_play_alike_and_nothing_is_written(simherd, troubled):
    before, flags = snapshot(troubled.results), ["--seed", 5, "--episodes", 30, "--deterministic"]
    of_run = figures_of(simherd, troubled.run, *flags, "--env-args")["behaviors"]
    of_file = figures_of(simherd, troubled.run / "3DBall.onnx", *flags, "--env", "stub:balance")
    assert of_run == of_file["behaviors"]
    reward = of_run["3DBall?team=0"]["reward"]
    assert reward["min"] < reward["ci95"][0] < reward["mean"] < reward["ci95"][1] < reward["max"]
    assert snapshot(troubled.results) == before


def test_episodes_lost_to_a_crash_are_played_again(simherd, troubled, tmp_path):
    fault = ["--fault", "signal:SIGSEGV@3", "--fault-once", tmp_path / "once"]
    code, output, errors = simherd(
        "eval", troubled.run, "--best", "--episodes", 20, "--env-args", *fault
    )
    assert (code, "SIGSEGV" in errors, "Next: Restarting it." in errors) == (0, True, True)
    assert "3DBall?team=0: 20 episodes, and 12 lost to failures\n  reward       mean " in output


def test_a_run_of_mlagents_learn_is_played_in_its_lesson(simherd, imported):
    figures = figures_of(simherd, imported, "--episodes", 1, "--env", "stub:balance")
    assert figures["lessons"] == {"gravity": 1}


def test_only_what_the_user_set_in_vain_is_warned_of(simherd, troubled, tmp_path):
    run = shutil.copytree(troubled.run, tmp_path / "ppo")
    with (run / "configuration.yaml").open("a") as config:
        config.write("simherd: {stop_at_reward: 1}\n")
    code, output, errors = simherd(
        "eval",
        run,
        "--json",
        "--episodes",
        1,
        "--env",
        "stub:balance",
        "--set",
        "env_settings.seed=4",
        "--set",
        "behaviors.3DBall.max_steps=5",
        "--base-port",
        free_ports(1),
    )
    assert (code, json.loads(output)["seed"]) == (0, 4)
    (warning,) = (line for line in errors.splitlines() if not line.startswith("[INFO]"))
    assert "--set behaviors.3DBall.max_steps has no effect" in warning
    assert f"[INFO] Playing {run}, step " in errors


@pytest.mark.slow
def test_memory_is_carried_and_cleared_as_in_unity(simherd, tmp_path, request):
    project = Project(tmp_path)
    project.config = request.config.rootpath / "config" / "ppo" / "recall.yaml"
    result = project.train("--seed", 1, "--stop-at-reward", 0.95, scene="recall")
    assert (result.ended, result.steps["Recall"] < 20_000) == ("target_reward", True)
    figures = figures_of(simherd, project.run, "--deterministic")["behaviors"]["Recall?team=0"]
    assert (figures["reward"]["mean"], figures["length"]["mean"]) == (1, 4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("3dball-continuous", []),
        ("maze-visual", ["--observations", 0, "--camera", "21x21", "--branches", 5]),
    ],
)
def test_models_of_ml_agents_play_whatever_they_fit(simherd, corpus, name, shape):
    model, stub = corpus / "models" / f"{name}.onnx", ["--episode-length", 3, *shape]
    figures = figures_of(simherd, model, "--env", "stub:load", "--env-args", *stub)
    assert figures["behaviors"]["Load?team=0"]["episodes"] == 100


def test_a_model_that_does_not_fit_or_is_none_is_refused(simherd, troubled, tmp_path):
    stub = ["--env", "stub:corridor", "--base-port", free_ports(1), "--env-args"]
    code, _, errors = simherd("eval", troubled.run, *stub, "--behavior-name", "3DBall")
    assert (code, "obs_0 is [8] in the model, and [6] in the build" in errors) == (2, True)
    (tmp_path / "lfs.onnx").write_text("version 1\n")
    assert "is not a usable .onnx" in simherd("eval", tmp_path / "lfs.onnx", *stub)[2]


def step_of(deciding, ended=(), **details):
    """Agents of one group, each of which earns 1."""

    def columns(ids):
        ones = np.ones(len(ids), np.float32)
        return {
            "obs": [ones[:, None]],
            "reward": ones,
            "agent_id": np.array(ids, np.int32),
            "group_id": np.ones(len(ids), np.int32),
            "group_reward": 0 * ones,
        }

    decisions = DecisionSteps(action_mask=None, **columns(deciding))
    terminals = TerminalSteps(interrupted=np.zeros(len(ended), bool), **columns(ended))
    return Event(EventKind.STEP, 0, 0, {}, {"B": (decisions, terminals)}, **details)


@pytest.fixture
def team():
    actor = new_algorithm(spec_of(ACTIONS["continuous"], (1,))).actor
    return Team(Model(serialize_actor(actor), "model", False), episodes=3)


def test_a_member_has_left_early_if_its_group_goes_on(team):
    for event in (step_of([0, 1, 2]), step_of([1, 2], [0]), step_of([0, 1, 2], [1, 2])):
        team.step(event, "B")
    assert [episode.left_early for episode in team.sample.finished] == [True, False, False]


def test_a_decision_just_before_the_end_earns_its_reward_and_starts_nothing(team):
    team.step(step_of([0]), "B")
    team.step(step_of([0], [0], superseded={"B": [0]}), "B")
    team.cut_off(worker_id=0)
    [episode] = team.sample.finished
    assert (episode.reward, episode.length, episode.left_early) == (2, 1, False)
    assert team.sample.lost == 0


def test_one_environment_that_exits_costs_only_its_own_episode(team):
    team.step(step_of([0, 1, 2]), "B")
    team.cut_off(worker_id=0, agent_id=1)
    team.step(step_of([], [0, 1, 2]), "B")
    assert (len(team.sample.finished), team.sample.lost) == (2, 1)


VANISHING = """
import numpy as np
from mlagents_envs.base_env import *

SPEC = BehaviorSpec([ObservationSpec((8,), (1,), ObservationType.DEFAULT, "s")], ActionSpec(2, ()))

class Vanishing(BaseEnv):
    '''Each agent earns 1 on each of its three decisions, and is then gone.'''
    behavior_specs, steps = {"3DBall": SPEC}, 0
    def step(self): self.steps += 1
    def get_steps(self, name):
        ids, zero = np.array([self.steps // 3], np.int32), np.zeros(1, np.float32)
        seen = [np.zeros((1, 8), np.float32)]
        return DecisionSteps(seen, zero + 1, ids, None, 0 * ids, zero), TerminalSteps.empty(SPEC)
    reset = close = set_actions = set_action_for_agent = lambda *_: None
"""


@pytest.mark.slow
def test_agents_that_vanish_are_not_waited_for(simherd, troubled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vanishing.py").write_text(VANISHING)
    model, env = troubled.run / "3DBall.onnx", "py:vanishing:Vanishing"
    _, output, errors = simherd("eval", model, "--env", env, "--episodes", 5, "--json")
    (figures,) = json.loads(output)["behaviors"].values()
    assert (figures["episodes"], figures["reward"]["mean"]) == (5, 2)
    assert "never ended their episodes" in errors
