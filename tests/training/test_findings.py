"""Each reason why a run does not learn has a broken scene, for `learn` or for `doctor`."""

import re

import pytest

from simherd.cli.doctor_checks import build
from simherd.cli.doctor_checks.build import check_build
from simherd.reporting.history import read_history
from simherd.reporting.page import render_page
from tests.support import free_ports
from tests.training import broken_envs
from tests.training.curricula import lessons
from tests.training.runs import CONFIGS, Project, settings_of

slow = pytest.mark.slow


def flags_for(env):
    return ["--env", f"py:{broken_envs.__name__}:{env}", "--in-process", "--seed", 1]


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_SHORTEST_PLAY_S", 0)
    monkeypatch.setattr(build, "_STEPS_FOR_A_RARE_REWARD", 2000)
    monkeypatch.setattr(build, "_LONGEST_PLAY_S", 600)
    monkeypatch.setattr(build, "ENDLESS_DECISIONS", 300)

    def examine(env, top=None, **settings):
        project = Project(tmp_path)
        project.configure(top, name=None, **{"network_settings": {"normalize": False}} | settings)
        checks = check_build(settings_of(project.arguments(*flags_for(env), scene=None)))
        return [check for check in checks if check.status != "ok"]

    return examine


@pytest.mark.parametrize(
    ("env", "status", "code", "evidence"),
    [
        ("Blind", "problem", "constant-observations", r"sensor 0 .*has been 0"),
        ("Deaf", "problem", "no-action-effect", "played twice for 400 steps"),
        ("InMillimeters", "note", "observation-scale", r"sensor 0 .* 5e\+03 at index 1\."),
        ("Throttle", "note", "unused-action", "continuous action 1 had no effect"),
        ("Lavish", "note", "reward-scale", r"size of 1e\+05"),
        ("EndsAtOnce", "note", "one-step-episodes", "lasted one step"),
        pytest.param("Endless", "note", "endless-episodes", "none has in 400", marks=slow),
        pytest.param("Unpaid", "note", "no-reward", "no reward has come in 2,000", marks=slow),
        pytest.param("FlatRate", "note", "constant-reward", "has paid 0.1", marks=slow),
    ],
)
def test_the_doctor_names_the_one_fault(doctor, env, status, code, evidence):
    (check,) = doctor(env)
    assert (check.status, check.data["finding"]["code"]) == (status, code)
    assert re.search(f"^{env}: .*{evidence}", check.detail)


def test_the_doctor_names_one_dead_sensor(doctor):
    (check,) = doctor("OneDeadSensor", network_settings={"vis_encode_type": "match3"})
    assert check.data["finding"]["subject"] == "sensor 1 (rays)"


@pytest.mark.parametrize("env", ["Unseeded", "DeafAndGusty"])
def test_the_doctor_says_if_a_scene_does_not_repeat(doctor, env):
    (check,) = doctor(env)
    assert check.status == "note"
    assert "does not repeat well enough to tell" in check.detail


def test_the_doctor_names_a_lesson_that_ends_with_the_run(doctor):
    last = lessons({"measure": "progress", "threshold": 1}, behavior="Doors")
    (check,) = doctor("Doors", {"environment_parameters": {"size": last}})
    assert "the lesson after 'Lesson0' of size cannot be reached" in check.detail


def test_what_is_normal_or_taken_care_of_raises_no_alarm(doctor):
    assert doctor("Doors") == []
    assert doctor("InMillimeters", network_settings={"normalize": True}) == []
    assert doctor("Lavish", reward_signals={"extrinsic": {"strength": 1e-5}}) == []


@slow
def test_a_sparse_reward_raises_no_alarm(doctor):
    assert doctor("Sparse") == []


@slow
def test_the_doctor_finds_nothing_in_a_first_lesson_of_one_step(monkeypatch):
    monkeypatch.setattr(build, "_SHORTEST_PLAY_S", 0)
    flags = ["--env", "stub:vault", "--base-port", str(free_ports(1))]
    checks = check_build(settings_of([str(CONFIGS / "vault.yaml"), *flags]))
    assert [check for check in checks if check.status != "ok"] == []


def learn(tmp_path, env, steps, top=None, copies=16, **hyperparameters):
    project = Project(tmp_path)
    project.configure(
        top,
        name=None,
        max_steps=steps,
        summary_freq=steps,
        network_settings={"normalize": False},
        hyperparameters={"num_epoch": 1, "buffer_size": 256, "batch_size": 128} | hyperparameters,
    )
    project.train(*flags_for(env), "--num-envs", copies, "--envs-per-worker", copies, scene=None)
    return {finding.code: finding for _, finding in read_history(project.run, "run").findings}


def test_learn_tells_once_and_the_report_shows_it(tmp_path, said):
    assert set(learn(tmp_path, "Blind", 3000)) == {"constant-observations"}
    assert said.text.count("its observations never change") == 1
    assert "CollectObservations" in said.text
    page = render_page([read_history(tmp_path / "results" / "ppo", "run")])
    assert "its observations never change" in page


HASTY = {"learning_rate": 0.1, "learning_rate_schedule": "constant", "beta": 0}


@slow
@pytest.mark.parametrize(
    ("env", "steps", "options", "code"),
    [
        ("Unpaid", 2500, {}, "no-reward"),
        ("Endless", 2500, {"copies": 4}, "endless-episodes"),
        ("Throttle", 12000, HASTY, "action-at-bound"),
        ("Lottery", 10000, HASTY | {"learning_rate": 1.0}, "entropy-collapse"),
        ("Lottery", 15500, {}, "critic-explains-nothing"),
        ("Decays", 8000, {}, "reward-fell"),
    ],
)
def test_learn_finds_it_as_it_goes(tmp_path, env, steps, options, code):
    assert code in learn(tmp_path, env, steps, **options)


@slow
def test_a_lesson_beyond_any_episode_is_found_and_a_certain_good_policy_is_not(tmp_path):
    top = {"environment_parameters": {"size": lessons({"threshold": 10}, behavior="Doors")}}
    found = learn(tmp_path, "Doors", 8000, top, **HASTY)
    assert set(found) == {"unreachable-lesson"}
    assert "above 10, but the best of" in found["unreachable-lesson"].evidence
