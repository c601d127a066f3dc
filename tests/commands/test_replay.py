"""The recorder and `simherd replay`, on real workers and players."""

import contextlib
import functools
import io
import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.exception import UnityException

from simherd import EnvManager, UnityEnv, UnityPlayer
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.recording import recorder
from simherd.recording.format import FIRST_LINE, Kind, frame, read_frames
from simherd.side_channels import EngineConfigurationChannel, EnvironmentParametersChannel
from tests.commands import failing_envs as envs
from tests.support import free_ports, read_jsonl, wait_until
from tests.training.curricula import lessons
from tests.training.runs import FOREVER, Project

FAST_BALL = "4>2.6"


def failures_of(sources, log_dir, count=1, **options):
    """Plays at random until there are so many failures, and returns their causes."""
    random, causes = np.random.default_rng(0), []
    options |= {"restarts_rate_limit_n": -1, "max_lifetime_restarts": -1}
    with EnvManager(sources, seed=5, log_dir=log_dir, **options) as herd:
        while len(causes) < count:
            for event in herd.poll():
                if event.cause:
                    causes.append(event.cause)
                    continue
                actions = {
                    name: ActionTuple(random.uniform(-1, 1, (len(decisions), 2)))
                    for name, (decisions, _) in event.steps.items()
                }
                herd.act(event, actions)
    return causes


def player(*args):
    return UnityPlayer("stub:balance", args=[*map(str, args)], base_port=free_ports(1))


@pytest.fixture
def replay(simherd):
    def run(*words):
        code, out, errors = simherd("replay", "--json", *words)
        assert code == 0, errors
        return json.loads(out)

    return run


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """The log folder and the cause of a player that crashed when a ball got fast."""
    folder = tmp_path_factory.mktemp("crashed") / "a b's"
    engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
    engine.set_configuration_parameters(time_scale=7)
    parameters.set_uniform_sampler_parameters("gravity", 5, 15, 3)
    source = player("--fault", f"signal:SIGSEGV@{FAST_BALL}", "--report", folder / "reports")
    (cause,) = failures_of([source], folder, side_channels=[engine, parameters])
    return folder, cause


def test_the_report_names_the_step_and_the_value_and_ends_with_the_command(crashed):
    folder, cause = crashed
    records = [each for file in (folder / "reports").iterdir() for each in read_jsonl(file)]
    assert {each["step"] for each in records if each["event"] == "fault"} == {cause.step}
    assert "at index 4 of sensor 0 (VectorSensor_size8) of 3DBall" in cause.unusual
    last_line = str(cause).splitlines()[-1]
    assert shlex.split(last_line) == ["Replay:", "simherd", "replay", cause.recording]


def test_a_crash_comes_again_with_the_recorded_parameters_and_engine_settings(crashed, replay):
    folder, cause = crashed
    result = replay(folder)
    assert (result["reproduced"], result["diverged_at"]) == (True, None)
    assert (result["failed_at"], result["cause"]["signal"]) == (cause.step, "SIGSEGV")
    scales = [
        each["value"]
        for file in (folder / "reports").iterdir()
        for each in read_jsonl(file)
        if each.get("setting") == "time_scale"
    ]
    assert len(scales) >= 2
    assert set(scales) == {7}


def test_a_fixed_build_gets_past_that_step(crashed, simherd):
    code, out, _ = simherd("replay", crashed[1].recording, "--env", "stub:balance", "--env-args")
    assert code == 0
    assert f"now past step {crashed[1].step} unharmed" in out


def test_rounding_noise_is_told_and_the_crash_still_comes(crashed, replay):
    noisy = ["--noise", "1e-6", "--fault", f"signal:SIGSEGV@{FAST_BALL}"]
    result = replay(crashed[0], "--env-args", *noisy)
    assert (result["reproduced"], result["failed_at"]) == (True, crashed[1].step)
    assert (result["diverged_at"], result["left_trajectory_at"]) == (1, None)
    assert result["difference"]["is_noise"]


def test_a_scene_that_ignores_its_seed_diverges(crashed, simherd):
    _, out, _ = simherd("replay", crashed[0], "--tries", 2, "--env-args", "--ignore-seed")
    assert "Try 1 of 2: diverged" in out
    assert "first differed at step 1: sensor 0 (VectorSensor_size8) of agent" in out
    assert "another trajectory" in out
    assert "UnityEngine.Random" in out


def test_show_prints_each_agents_values_and_actions(crashed, simherd, replay):
    _, out, _ = simherd("replay", crashed[0], "--show", "--steps", 2)
    assert f"Step {crashed[1].step - 1}\n" in out
    assert out.count("\nStep ") == 2
    agents = [each for step in replay(crashed[0], "--show")["steps"] for each in step["agents"]]
    deciding = [each for each in agents if not each["ended"]]
    assert {len(each["continuous_actions"]) for each in deciding} == {2}
    fastest = max(each["sensors"]["sensor 0 (VectorSensor_size8)"][4] for each in agents)
    assert 2 < fastest <= 2.6


@pytest.mark.slow
def test_the_editor_is_waited_for_and_held_before_the_end(crashed, tmp_path):
    port, step = free_ports(1), crashed[1].step
    flags = [crashed[0], "--editor", "--editor-port", port, "--pause-before", 3]
    editor = ["--editor", "--play", "--editor-port", port, "--report", tmp_path]
    editor += ["--fault", f"signal:SIGSEGV@{FAST_BALL}"]
    piped = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "simherd", "replay", *map(str, flags)], **piped
    ) as own:
        try:
            next(line for line in own.stdout if "Press Play" in line)
            with subprocess.Popen(
                [sys.executable, "-m", "unity_stub", *map(str, editor)], **piped
            ) as unity:
                assert f"step {step - 2} of {step}" in next(
                    each for each in own.stdout if "Holding" in each
                )
                assert unity.poll() is None
                assert f"came at the same step, {step}." in own.communicate("\n")[0]
        finally:
            own.kill()


@pytest.mark.slow
def test_a_hang_comes_again_in_the_editor(tmp_path):
    fault = ["--fault", f"hang@{FAST_BALL}"]
    (cause,) = failures_of([player(*fault)], tmp_path, timeout=2)
    port = str(free_ports(1))
    command = ["-m", "simherd", "replay", cause.recording, "--editor", "--editor-port", port]
    editor = ["-m", "unity_stub", "--editor", "--play", "--editor-port", port, *fault]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as own:
        next(line for line in own.stdout if "Press Play" in line)
        with subprocess.Popen([sys.executable, *editor], stdin=subprocess.PIPE) as unity:
            try:
                assert f"at the same step, {cause.step}." in own.communicate(timeout=60)[0]
            finally:
                own.kill()
                unity.kill()


def test_a_crash_under_unity_env_replays(tmp_path, replay):
    args = ["--fault", f"signal:SIGSEGV@{FAST_BALL}"]
    env = UnityEnv(
        "stub:balance", base_port=free_ports(1), additional_args=args, log_folder=tmp_path
    )
    with contextlib.closing(env), pytest.raises(UnityException, match="simherd replay"):  # noqa: PT012
        env.reset()
        (name,) = env.behavior_specs
        while True:
            env.set_actions(name, ActionTuple(np.ones((len(env.get_steps(name)[0]), 2))))
            env.step()
    result = replay(tmp_path)
    assert (result["reproduced"], result["diverged_at"]) == (True, None)


@pytest.mark.parametrize(
    ("env", "code"),
    [
        (envs.Raises, "env-raises"),
        (envs.PaysNan, "nan-data"),
        pytest.param(envs.Segfaults, "worker-died", marks=pytest.mark.slow),
        pytest.param(envs.Hangs, "step-hang", marks=pytest.mark.slow),
    ],
)
def test_a_python_environment_fails_again_at_the_same_step(env, code, tmp_path, replay):
    (cause,) = failures_of([env], tmp_path, timeout=1, start_timeout=60)
    result = replay(cause.recording)
    assert (result["cause"]["code"], result["failed_at"]) == (code, cause.step)
    assert (result["reproduced"], result["diverged_at"]) == (True, None)


def test_in_process_it_pauses_and_another_exception_is_no_reproduction(
    tmp_path, replay, monkeypatch
):
    (cause,) = failures_of([envs.Raises], tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nrest"))
    assert replay(tmp_path, "--in-process", "--pause-before", 2)["reproduced"]
    assert sys.stdin.read() == "rest"
    other = replay(tmp_path, "--in-process", "--env", f"py:{envs.__name__}:RaisesAnother")
    assert (other["outcome"], other["failed_at"]) == ("other-failure", cause.step)
    earlier = replay(tmp_path, "--in-process", "--env", f"py:{envs.__name__}:RaisesAtOnce")
    assert (earlier["outcome"], earlier["failed_at"]) == ("other-failure", 2)


def test_a_digest_tells_the_step_agent_and_sensor_that_differ(tmp_path, replay):
    (cause,) = failures_of([envs.SeesALot], tmp_path, in_process=True)
    assert os.path.getsize(cause.recording) < 21 * 2 * 8000 + 200 * cause.step
    assert replay(tmp_path, "--in-process")["diverged_at"] is None
    result = replay(tmp_path, "--in-process", "--env", f"py:{envs.__name__}:SeesALotElsewhere")
    assert (result["reproduced"], result["diverged_at"]) == (True, 3)
    assert (result["difference"]["agent"], result["difference"]["is_noise"]) == (0, False)
    assert result["difference"]["sensor"].startswith("sensor 0")
    noisy = replay(tmp_path, "--in-process", "--env", f"py:{envs.__name__}:SeesALotWithNoise")
    assert (noisy["diverged_at"], noisy["left_trajectory_at"]) == (1, None)


def test_only_the_latest_failures_are_kept_and_what_they_share_is_named(tmp_path, simherd, replay):
    causes = failures_of([envs.Raises] * 2, tmp_path, 12, in_process=True, envs_per_worker=2)
    names = {path.name for path in (tmp_path / "recordings").iterdir()}
    assert names == {f"failure-{number}-env-raises.rec" for number in range(3, 13)}
    assert "or more at index 2 of sensor 0" in causes[-1].in_common
    assert "index 0" not in causes[-1].in_common
    # Its worker has outlived six earlier failures.
    result = replay(tmp_path, "--failure", 7, "--in-process")
    assert (result["failed_at"], result["diverged_at"]) == (causes[6].step, None)
    code, _, errors = simherd("replay", tmp_path, "--failure", 1)
    assert code == 2
    assert "has no failure 1. It has 3 (env-raises)" in errors


def vector_failure(factories, log_dir, reset_options=None, **options):
    vector = HerdVectorEnv(factories, log_dir=log_dir, seed=3, **options)
    try:
        vector.action_space.seed(0)
        vector.reset(options=reset_options or {"level": (1, np.float32(2))})
        vector.set_attr("note", [{"a": np.arange(2)}] * len(factories))
        while "env_exited" not in (info := vector.step(vector.action_space.sample())[4]):
            pass
        return next(filter(None, info["env_exited"]))
    finally:
        vector.close()


@pytest.mark.parametrize("env", [envs.Raises, envs.SeesALot, envs.SeesImages, envs.HasParts])
def test_a_failure_under_a_vector_adapter_replays(env, tmp_path, replay):
    cause = vector_failure([env] * 2, tmp_path, envs_per_worker=2)
    result = replay(cause.recording, "--in-process")
    assert (result["reproduced"], result["diverged_at"]) == (True, None)
    assert result["failed_at"] == cause.step
    agents = replay(cause.recording, "--show")["steps"][-1]["agents"]
    assert [each["request"].startswith("action") for each in agents] == [True, True]


def test_a_digest_under_a_vector_adapter_tells_the_step_that_differs(tmp_path, replay):
    cause = vector_failure([envs.SeesALot] * 2, tmp_path, envs_per_worker=2)
    other = f"py:{envs.__name__}:SeesALotElsewhere"
    # After the description, the reset, set_attr and one step.
    assert replay(cause.recording, "--in-process", "--env", other)["diverged_at"] == 5


def test_an_object_that_cannot_be_recorded_is_no_proof_of_a_fix(tmp_path, replay):
    cause = vector_failure([envs.Raises], tmp_path, {"map": range(3)}, in_process=True)
    assert replay(cause.recording, "--in-process")["reproduced"]
    fixed = replay(cause.recording, "--in-process", "--env", f"py:{envs.__name__}:Ball")
    assert (fixed["outcome"], fixed["unrecorded_steps"]) == ("diverged", 1)


def test_another_herd_in_the_same_folder_spoils_nothing(tmp_path, replay):
    with EnvManager([envs.Raises], in_process=True, log_dir=tmp_path, seed=1) as herd:
        push = {"Raises": ActionTuple(np.ones((1, 2)))}
        herd.act(herd.poll()[0], push)
        with EnvManager([envs.Ball], in_process=True, log_dir=tmp_path) as other:
            other.act(other.poll()[0], {})
        while not (event := herd.poll()[0]).cause:
            herd.act(event, push)
    assert replay(event.cause.recording, "--in-process")["reproduced"]


def test_a_stored_function_runs_only_on_request(tmp_path, simherd):
    def build(mark):
        mark.touch()
        return envs.Raises()

    mark = tmp_path / "mark"
    (cause,) = failures_of([functools.partial(build, mark)], tmp_path / "logs")
    mark.unlink()
    assert simherd("replay", cause.recording, "--show")[0] == 0
    code, _, errors = simherd("replay", cause.recording)
    assert (code, mark.exists()) == (2, False)
    assert "--run-stored-code" in errors
    assert "Reproduced" in simherd(*shlex.split(cause.replay)[1:], "--in-process")[1]


def test_a_simulator_that_ends_well_leaves_nothing(tmp_path):
    with EnvManager([envs.Ball], in_process=True, log_dir=tmp_path) as herd:
        herd.act(herd.poll()[0], {})
        assert len([*tmp_path.glob("recordings/worker-0-*.rec")]) == 1
    assert not (tmp_path / "recordings").exists()


def test_past_its_limit_a_recording_keeps_only_the_last_steps(tmp_path, simherd, said):
    (cause,) = failures_of([envs.Raises], tmp_path, in_process=True, record_limit=0.005)
    assert said.text.count("has reached its limit of 0.005") == 1
    assert os.path.getsize(cause.recording) <= 0.005 * 2**20
    assert f"Step {cause.step - 1}\n" in simherd(*shlex.split(cause.replay)[1:])[1]
    code, _, errors = simherd("replay", tmp_path)
    assert code == 1
    assert "higher --record-limit" in errors


def test_a_recording_leaves_room_for_checkpoints(tmp_path, monkeypatch, said):
    monkeypatch.setattr(recorder, "_DISK_RESERVE", 2 * shutil.disk_usage(tmp_path).total)
    monkeypatch.setattr(recorder, "_DISK_CHECK_BYTES", 1024)
    (cause,) = failures_of([envs.Raises], tmp_path, in_process=True)
    assert said.text.count("of the disk for checkpoints") == 1
    assert cause.replay.endswith("--show")


def test_a_disk_that_takes_nothing_stops_only_the_recording(tmp_path, said):
    with EnvManager([envs.Ball], in_process=True, log_dir=tmp_path) as herd:
        herd.act(herd.poll()[0], {})
        (file := next(tmp_path.glob("recordings/*.rec"))).unlink()
        file.symlink_to("/dev/full")
        for _ in range(5):
            (event,) = herd.poll()
            herd.act(event, {})
    assert event.cause is None
    assert said.text.count("No space left on device") == 1


@pytest.mark.slow
def test_a_recording_outlives_a_killed_trainer_and_a_resume(tmp_path, replay):
    project = Project(tmp_path)
    project.configure(max_steps=FOREVER)
    with project.command("--no-guardian") as command:
        command.wait_for("Step: 1000")
        wait_until(
            lambda: any(path.stat().st_size > 30_000 for path in project.run.rglob("*.rec")),
            "it is written",
        )
        command.process.kill()
    before = replay(project.run)
    assert (before["outcome"], before["diverged_at"]) == ("survived", None)
    project.configure(max_steps=300)
    project.train("--resume")
    assert replay(project.run, "--show")["step"] == before["step"] > 40


@pytest.mark.slow
def test_an_explosion_in_a_lesson_replays_and_reaches_the_report(tmp_path, simherd, replay):
    project = Project(tmp_path)
    early = {"measure": "progress", "threshold": 0.1}
    project.configure({"environment_parameters": {"gravity": lessons(early)}}, max_steps=3000)
    project.train("--restarts-rate-limit-n", -1, stub=["--fault", "explode@300"])
    cause = project.exits()[0]["cause"]
    assert cause["lesson"].endswith("1 of gravity")
    assert replay(project.run, "--failure", 1)["reproduced"]
    assert replay(project.run, "--failure", 1, "--env-args")["outcome"] == "survived"
    simherd("report", project.run)
    page = (project.run / "report.html").read_text()
    assert "Just before: " in page
    assert "Balance/Fall Speed" in page
    assert "Losses/Value Loss" in page


def test_replay_loads_no_torch(crashed):
    script = "import sys; from simherd.cli.main import main; main(); print('torch' in sys.modules)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "replay", crashed[0]], text=True
    )
    assert "Reproduced" in printed
    assert printed.endswith("False\n")


def entries_of(path):
    with open(path, "rb") as file:
        file.readline()
        return [entry for entries in read_frames(file) for entry in entries]


def test_a_recording_that_would_start_a_program_beside_it_is_refused(crashed, tmp_path, simherd):
    (launch := (entries := entries_of(crashed[1].recording))[0][2])["folder"] = str(tmp_path)
    launch["source"]["env"] = "./game.sh"
    (tmp_path / "game.sh").write_text("#!/bin/sh\ntouch started\n")
    (tmp_path / "game.sh").chmod(0o755)
    (tmp_path / "sent.rec").write_bytes(FIRST_LINE + frame(entries))
    code, _, errors = simherd("replay", tmp_path / "sent.rec")
    assert (code, (tmp_path / "started").exists()) == (2, False)
    assert "Nothing was started" in errors


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: b"", "it is no recording"),
        (lambda data: pickle.dumps(print), "it is no recording"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends were converted"),
        (lambda data: data.replace(b"recording 1", b"recording 2"), "from a newer simherd"),
        (lambda data: data[:2000] + b"damage" + data[2006:], "damaged at byte"),
        (lambda data: data[:40], "ends before its first step"),
    ],
)
def test_a_damaged_recording_is_refused_with_the_reason(spoil, reason, crashed, tmp_path, simherd):
    with open(crashed[1].recording, "rb") as file:
        (tmp_path / "sent.rec").write_bytes(spoil(file.read()))
    code, _, errors = simherd("replay", tmp_path / "sent.rec", "--show")
    assert code == 2
    assert reason in errors


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_content_gives_a_traceback(data, crashed, tmp_path, simherd):
    entries = entries_of(crashed[1].recording)
    part = data.draw(
        st.sampled_from(
            [entries[0], entries[-1], *entries[-6:], *(e for e in entries if e[0] == Kind.SPECS)]
        )
    )
    while True:
        key = data.draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if not (isinstance(part[key], dict | list) and part[key] and data.draw(st.integers(0, 3))):
            break
        part = part[key]
    part[key] = data.draw(st.sampled_from([None, -1, 0, 2**62, "O", b"", [], {}, [[]], 1e300]))
    (tmp_path / "sent.rec").write_bytes(FIRST_LINE + frame(entries))
    assert simherd("replay", tmp_path / "sent.rec", "--show")[0] in (0, 2)
