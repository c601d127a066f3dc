import json
import re
import shutil

import numpy as np
import pytest

from simherd.cli.sweeping.hopeless import is_hopeless
from simherd.cli.sweeping.ledger import SeedRun, Trial
from simherd.cli.sweeping.ranking import as_lines, ranked
from simherd.cli.sweeping.search import next_values
from simherd.cli.sweeping.space import Space
from simherd.settings import load_settings
from tests.support import wait_until
from tests.training.runs import Project, parsed_flags, snapshot

HYPER = "behaviors.3DBall.hyperparameters"
RATE = f"{HYPER}.learning_rate"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def sweep(simherd, project, monkeypatch):
    """Runs it in this process, whose signal handlers must stay as they are."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *flags, **options: simherd("sweep", *project.arguments(*flags, **options))


def space_of(project, *tried, flags=()):
    return Space(parsed_flags(project.arguments(*flags)), tried)


def ledger_of(project):
    path = project.run / "sweep.json"
    return json.loads(path.read_text()) if path.exists() else {"trials": []}


def states_of(project):
    trials = ledger_of(project)["trials"]
    return [[run["state"] for run in trial["runs"].values()] for trial in trials]


def trial_with(number, *scores, training=None, **others):
    runs = {
        seed: SeedRun(state="failed", cause="It crashed.")
        if score is None
        else SeedRun(state="done", score=score, training_reward=training)
        for seed, score in enumerate(scores, 1)
    }
    return Trial(number=number, runs=runs, **{"values": {}} | others)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--try", f"{HYPER}.learning_rat=1,2"], "--try.*learning_rate"),
        (["--try", "behaviors.3DBal.max_steps=1,2"], "Did you mean '3DBall'"),
        (
            ["--try", "behaviors.3DBall.network_settings.hiden_units=8,16"],
            "same thing.*hidden_units",
        ),
        (["--try", "default_settings.hyperparameters.batch_size=32,64"], "same thing.*not reach"),
        (["--try", "env_settings.num_envs=1,2", "--num-envs", "1"], "same thing"),
        (["--try", f"{RATE}=1e-3,0.001"], "same thing"),
        (["--try", f"{RATE}=1e-3..1e-4"], "LOW must be less"),
        (["--try", f"{RATE}=1e-3.."], "a range is two plain numbers"),
        (["--try", f"{RATE}=1..1e999"], "LOW must be less"),
        (["--try", f"{HYPER}.lambd=0.9..1.5"], "at most 1"),
        (["--try", f"{HYPER}.num_epoch=3,many"], "many"),
        (["--try", f"{HYPER}.num_epoch=1.5..4"], "whole number"),
        (["--try", f"{HYPER}.buffer_size=1,000"], "not 1,000"),
        (["--try", f"{HYPER}.beta=[1,2"], "cannot read"),
        (["--try", "behaviors.3DBall.threaded=0..1"], "no number"),
        (["--try", RATE], "KEY=a,b,c"),
        (["--try", "env_settings.seed=1,2"], "--seeds"),
        (["--try", f"{RATE}=1,2", "--set", f"{RATE}=3"], "Keep one"),
        (["--try", f"{RATE}=1..2", "--trials", "5000"], "limit is 1,000"),
        (["--try", "behaviors.3DBall.self_play=null,{window: 5}"], "its ELO"),
        (["--initialize-from", "nosuch"], "no checkpoint in"),
        (["--seeds", "0"], "--seeds must be"),
        (["--inference"], "not for a sweep"),
        (["--resume"], "there is none"),
    ],
)
def test_a_bad_command_is_refused_before_anything_starts(sweep, project, flags, cause):
    code, _, errors = sweep(*flags)
    assert code == 2
    assert re.search(cause, errors, re.S), errors
    assert not project.results.exists()


def test_a_sweep_needs_a_build_that_exists(sweep, project):
    assert "Give --env" in sweep(scene=None)[2]
    code, _, errors = sweep("--env", project.folder / "Missing", scene=None)
    assert (code, "Missing" in errors, project.results.exists()) == (1, True, False)


def test_lists_give_every_combination_and_keep_commas_in_brackets(project):
    memory = "behaviors.3DBall.network_settings.memory"
    space = space_of(
        project, f"{RATE}=1e-3, 1e-4", f"{memory}=null,{{memory_size: 8, sequence_length: 4}}"
    )
    trials = []
    while values := next_values(space, trials, wanted=4):
        trials.append(trial_with(len(trials) + 1, 0.0, values=values))
    behaviors = [space.settings_for(trial.values).behaviors["3DBall"] for trial in trials]
    assert [
        (each.hyperparameters.learning_rate, bool(each.network_settings.memory))
        for each in behaviors
    ] == [(1e-3, False), (1e-3, True), (1e-4, False), (1e-4, True)]


def test_ranges_keep_their_type_and_the_search_closes_in(project):
    size = "behaviors.3DBall.network_settings.memory.memory_size"
    space, trials = space_of(project, f"{RATE}=1e-6..1", f"{size}=2..8"), []
    for number in range(1, 25):
        values = next_values(space, trials, wanted=24)
        assert values[size] in ("2", "4", "6", "8"), "an odd one is invalid"
        distance = abs(np.log10(float(values[RATE])) + 4)
        trials.append(trial_with(number, -distance, values=values))
    assert np.median([trial.scores[0] for trial in trials[-10:]]) > -1, "at random it is -1.5"


def test_a_tried_key_wins_over_the_recipe(project):
    space = space_of(project, f"{RATE}=1e-3,1e-4", flags=["--recipe", "fast"])
    assert space.first.kept_from_recipe("3DBall") == {"hyperparameters.learning_rate"}


def test_the_ranking_is_by_the_mean_of_whole_trials_and_then_by_speed_of_learning():
    trials = [
        trial_with(1, 9.0, None),
        trial_with(2, 0.0, 8.0),
        trial_with(3, 5.0, 5.0, training=1.0),
        trial_with(4, 5.0, 5.0000001, training=0.5),
    ]
    assert [trial.number for trial in ranked(trials)] == [3, 4, 2, 1]
    text = "\n".join(as_lines(trials))
    assert "-46.825 to 54.825" in text  # 4, give or take 12.706 x 4.
    assert "trial-001, seed 2 failed: It crashed." in text
    assert "within noise" in text
    clear = [trial_with(1, 1.0, 1.1, 1.2), trial_with(2, 5.0, 5.1, 5.2)]
    assert "trial-002 beats trial-001 by more than noise" in "\n".join(as_lines(clear))


@pytest.mark.parametrize(
    ("rewards", "leader", "expected"),
    [
        ([0, 0.1, 0, 0.1], [0, 3, 6, 9, 10, 10], True),
        ([0], [0, 3, 6, 9, 10, 10], False),
        ([0, 1, 2, 3], [0, 3, 6, 9, 10, 10], False),
        ([0, 0, 0], [0, 0, 1, 2, 9, 10], False),
        ([0, 9, 0, 0], [0, 3, 6, 9, 10, 10], False),
        ([0, 0.2, 0, 0.2], [0, 0.5, 0.2, 0.5, 0.3, 0.4], False),
    ],
    ids=["flat", "too early", "only slower", "all start late", "has been good", "all is noise"],
)
def test_only_a_run_that_is_far_behind_is_hopeless(rewards, leader, expected):
    run, best = ({"A": np.array(list(enumerate(each, 1)), float)} for each in (rewards, leader))
    assert is_hopeless(run, [best]) == expected


def test_a_failed_trial_is_recorded_and_the_winner_is_left_in_the_folder(sweep, project, simherd):
    project.configure(max_steps=300, summary_freq=100)
    tried = ["--try", "env_settings.env_args=[--fault, 'exit:3@5'],[]", "--seeds", 1]
    flags = [*tried, "--env", "stub:balance", "--episodes", 4, "--max-lifetime-restarts", 0]
    code, out, errors = sweep(*flags, "--json", scene=None)
    winner, loser = json.loads(out)["trials"]
    assert (code, winner["name"], loser["runs"]["1"]["state"]) == (0, "trial-002", "failed")
    assert "code 3" in loser["runs"]["1"]["cause"]
    assert "the sweep goes on" in errors
    model = project.run / "trial-002" / "seed-1" / "3DBall.onnx"
    assert (project.run / "3DBall.onnx").read_bytes() == model.read_bytes()
    best = load_settings(project.run / "best.yaml").settings
    assert (best.env_settings.env_args, best.checkpoint_settings.run_id) == ((), "ppo-best")

    before = snapshot(project.run)
    assert "--resume" in sweep(*flags, scene=None)[2]
    assert "--episodes was 4" in sweep(*flags, "--resume", "--episodes", 5, scene=None)[2]
    assert "is a sweep" in simherd("eval", project.run)[2]
    assert snapshot(project.run) == before
    (project.run / "sweep.json").write_text('{"trials": 3')
    assert "damaged" in sweep(*flags, "--resume", scene=None)[2]


def test_a_report_draws_the_seeds_in_a_folder_as_one_band(troubled, tmp_path, simherd):
    folder = tmp_path / "sweep"
    for run, old, new in (("a/1", "", ""), ("a/2", "seed: 3", "seed: 4"), ("b/1", "0.005", "0.1")):
        settings = shutil.copytree(troubled.run, folder / run) / "configuration.yaml"
        settings.write_text(settings.read_text().replace(old, new))
    assert simherd("report", folder)[0] == 0
    page = (folder / "report.html").read_text()
    assert "<th>a (2 seeds)</th><th>b/1</th>" in page
    assert simherd("report", folder / "a/1", folder / "a/2", "--out", tmp_path)[0] == 0
    assert "fill-opacity: 0.2" not in (tmp_path / "report.html").read_text()
    first_chart = page.partition("</svg>")[0]
    assert first_chart.count("fill-opacity: 0.2") == 2, "one for the reward, and one for the speed"


@pytest.mark.slow
def test_a_behavior_that_the_build_lacks_ends_the_sweep_after_one_run(sweep, project):
    project.configure(name=None, max_steps=100)
    code, _, errors = sweep("--try", "behaviors.3dball.max_steps=100,200", "--parallel", 1)
    assert (code, "The build has only 3DBall" in errors) == (2, True)
    assert len(ledger_of(project)["trials"]) == 1


@pytest.mark.slow
def test_judging_that_never_ends_fails_the_run(sweep, project, monkeypatch):
    monkeypatch.setattr("simherd.cli.sweeping.job._LEAST_JUDGING_S", 1.0)
    project.configure(name=None, max_steps=100)
    code, _, errors = sweep("--seeds", 1, scene="load", stub=["--episode-length", 10**8])
    assert (code, "Give the agent a Max Step" in errors) == (1, True)


@pytest.mark.slow
def test_self_play_is_scored_by_its_elo(sweep, project):
    project.configure(name="Duel", max_steps=1500, self_play={"play_against_latest_model_ratio": 0})
    code, out, _ = sweep("--seeds", 1, "--json", scene="duel")
    assert code == 0
    assert json.loads(out)["trials"][0]["score"]["mean"] == pytest.approx(1200, abs=200)


@pytest.mark.slow
def test_a_sweep_that_is_killed_half_way_finishes_after_a_resume(project):
    project.configure(max_steps=6000, checkpoint_interval=500, keep_checkpoints=1)
    flags = ["--try", f"{HYPER}.beta=1e-3..1e-2", "--trials", 2, "--seeds", 2, "--episodes", 4]
    flags += ["--parallel", 2, "--no-early-stop"]
    half_trained = project.run / "trial-002" / "seed-1" / "3DBall" / "checkpoint.pt"
    with project.command(*flags, name="sweep") as command:
        command.wait_for("Starting trial-002, seed 1")
        wait_until(half_trained.exists, "the second trial has saved")
        command.seen.update(command.process.children(recursive=True))
        command.process.kill()
    assert states_of(project)[1][0] == "waiting"
    values = [trial["values"] for trial in ledger_of(project)["trials"]]
    done = [f"seed-{n}" for n, state in enumerate(states_of(project)[0], 1) if state == "done"]
    before = [snapshot(project.run / "trial-001" / run) for run in done]

    with project.command(*flags, "--resume", name="sweep") as command:
        assert command.finish() == 0
    assert states_of(project) == [["done", "done"], ["done", "done"]]
    assert [trial["values"] for trial in ledger_of(project)["trials"]] == values
    assert done
    assert [snapshot(project.run / "trial-001" / run) for run in done] == before
    assert "continues from step" in (project.run / "trial-002" / "seed-1.log").read_text()
    assert (project.run / "best.yaml").exists()


@pytest.mark.slow
def test_a_hopeless_trial_stops_early_and_sigterm_saves_the_others(project):
    project.configure(max_steps=25_000, summary_freq=2000, network_settings={"hidden_units": 64})
    flags = ["--recipe", "fast", "--try", f"{RATE}=2e-3,0,1e-3", "--seeds", 1, "--parallel", 1]
    with project.command(*flags, "--episodes", 12, name="sweep") as command:
        command.wait_for("Stopping trial-002 early")
        log = project.run / "trial-003" / "seed-1.log"
        wait_until(lambda: log.exists() and "Step: 2000" in log.read_text(), "the third trains")
        command.process.terminate()
        assert command.finish() == 143
    assert states_of(project) == [["done"], ["stopped"], ["waiting"]]
    assert project.checkpoint(run=project.run / "trial-003" / "seed-1")["step"] >= 2000
    assert "add --resume" in command.stdout
