"""Runs on a real Ray cluster of two nodes, with room for one collector on each."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from ruamel.yaml import YAML

from tests.cluster.network import RAY_ADDRESS, share_token
from tests.support import is_gone, read_jsonl, stub_reports, wait_until
from tests.training.curricula import lessons
from tests.training.runs import CONFIGS, FOREVER
from unity_stub.baselines import measure

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

# Ray's own waits take a minute or two.
IMPATIENT_WITH_NODES = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}
IMPATIENT_WITH_THE_HEAD = {
    "RAY_gcs_rpc_server_reconnect_timeout_s": "8",
    "RAY_raylet_liveness_self_check_interval_ms": "1000",
    "RAY_grpc_client_keepalive_time_ms": "2000",
    "RAY_grpc_client_keepalive_timeout_ms": "5000",
}


@pytest.fixture(scope="module", autouse=True)
def token(machines):
    return share_token(*machines)


@pytest.fixture
def nodes(machines):
    """Starts whichever an earlier test has taken down."""
    head, second = machines
    if not head.processes():
        second.power_off()
        head.start_ray(cpus=1, environment=IMPATIENT_WITH_NODES)
    if not second.processes():
        second.set_wire("up")
        second.start_ray(cpus=1, environment=IMPATIENT_WITH_THE_HEAD)
    return machines


def on_ray(project, head, *flags, address=RAY_ADDRESS, **options):
    prefix = head.prefix_in(project.folder)
    return project.command("--ray", address, *flags, prefix=prefix, **options)


def placed(project, machine):
    events = read_jsonl(project.run / "run_logs" / "events.jsonl")
    return [e for e in events if e["kind"] == "PLACED" and e["host"] == machine.host]


def simulators_on(project, machine):
    stepping = {
        int(file.stem)
        for file in project.reports.glob("*.jsonl")
        if sum(record["event"] == "progress" for record in read_jsonl(file)) > 1
    }
    return [each for each in machine.processes() if each.pid in stepping]


def wait_for_simulators(project, machine, count):
    def are_stepping():
        return len(found := simulators_on(project, machine)) == count and found

    return wait_until(are_stepping, f"{count} simulators step on {machine.name}")


def wait_until_gone(processes):
    wait_until(lambda: all(is_gone(each.pid) for each in processes), "the simulators are gone")


def process_named(name, machine):
    (process,) = (each for each in machine.processes() if each.name() == name)
    return process


def gauges(project):
    return json.loads((project.run / "run_logs" / "timers.json").read_text())["gauges"]


def test_a_sweep_with_the_recipe_runs_as_many_seeds_at_a_time_as_the_cluster_has_cpus(
    project, nodes
):
    project.configure(max_steps=2000)
    flags = ["--seeds", 2, "--episodes", 4, "--recipe", "fast", "--json"]
    with on_ray(project, nodes[0], *flags, name="sweep") as command:
        assert command.finish() == 0, command.stderr
    assert "Runs at a time: 2" in command.stderr
    (trial,) = json.loads(command.stdout)["trials"]
    assert [run["state"] for run in trial["runs"].values()] == ["done", "done"]
    for events in project.run.glob("trial-001/*/run_logs/events.jsonl"):
        assert any(event["kind"] == "PLACED" for event in read_jsonl(events))


def test_a_build_that_is_missing_on_one_node_is_named(project, nodes):
    head, second = nodes
    (build := project.folder / "Build" / "Game").parent.mkdir()
    build.write_text("#!/bin/sh\nexec sleep 600\n")
    build.chmod(0o755)
    flags = ["--env", "Build/Game", "--num-envs", 2]
    with second.without(build.parent), on_ray(project, head, *flags, scene=None) as command:
        assert command.finish() == 1
    assert "The build is missing on this node: Build/Game is no player" in command.stderr
    assert f"[exe-not-found; simulator on {second.host}, during launch]" in command.stderr
    assert [event["outcome"] for event in project.exits()] == ["fatal"]


def test_remote_failures_arrive_with_their_cause_and_host(project, nodes):
    head, second = nodes
    project.configure(max_steps=FOREVER, summary_freq=1000)
    project.results.mkdir()
    flags = ["--num-envs", 4, "--timeout-wait", 10]
    with second.without(project.results), on_ray(project, head, *flags) as command:
        wait_for_simulators(project, head, 2)
        wait_for_simulators(project, second, 2)[0].send_signal(signal.SIGSEGV)
        command.wait_for(f"simulator on {second.host}, during step]")
        (crash,) = project.exits()
        (collector,) = placed(project, second)
        assert crash["worker_id"] - collector["worker_id"] in (0, 1)
        assert (crash["cause"]["signal"], crash["cause"]["host"]) == ("SIGSEGV", second.host)
        with open(crash["cause"]["log_path"]) as copied_log:
            assert copied_log.read()
        assert crash["cause"]["log_path"].startswith(str(project.run))
        replay = [sys.executable, "-m", "simherd", "replay", project.run, "--json"]
        replayed = json.loads(subprocess.check_output([*replay, "--env-args"]))
        assert replayed["recording"] == crash["cause"]["recording"]
        assert (replayed["outcome"], replayed["diverged_at"]) == ("survived", None)

        wait_for_simulators(project, second, 2)
        second.member(collector["pid"]).suspend()
        command.wait_for("Mean Reward", times=command.stdout.count("Mean Reward") + 4)
        second.member(collector["pid"]).resume()
        command.wait_for("stale steps are dropped")

        for code, fault in (("collector-died", "kill"), ("collector-silent", "suspend")):
            simulators = wait_for_simulators(project, second, 2)
            getattr(second.member(placed(project, second)[-1]["pid"]), fault)()
            command.wait_for(f"[{code}; collector on {second.host}, during step]")
            wait_until_gone(simulators)
        simulators = wait_for_simulators(project, second, 2) + simulators_on(project, head)
        command.process.terminate()
        assert command.finish() == 128 + signal.SIGTERM
    wait_until_gone(simulators)
    assert [event["outcome"] for event in project.exits()] == ["restarting"] * 3
    seeds = [record["seed"] for record in stub_reports(project.reports, "handshake")]
    assert len(set(seeds)) == len(seeds) == 9
    assert all(line.startswith("[INFO]") for line in command.stdout.splitlines())
    assert (project.run / "3DBall.onnx").exists()


def test_poca_with_memory_self_play_and_lessons(project, nodes):
    head, second = nodes
    lesson = {"measure": "progress", "threshold": 0.5, "require_reset": True}
    project.configure(
        {"environment_parameters": {"wind": lessons(lesson, behavior="Load")}},
        name="Load",
        trainer_type="poca",
        max_steps=FOREVER,
        network_settings={"memory": {"sequence_length": 4, "memory_size": 4}},
        self_play={"save_steps": 500, "swap_steps": 500, "team_change": 1500},
    )
    stub = ["--teams", 2, "--group-size", 3, "--episode-length", 10]
    flags = ["--num-envs", 2, "--set", "behaviors.Load.max_steps=12000"]
    with on_ray(project, head, *flags, address="auto", scene="load", stub=stub) as command:
        assert command.finish() == 0, command.stderr
    assert placed(project, head)
    assert placed(project, second)
    assert command.stdout.count("learns now") >= 5
    assert project.checkpoint("Load")["self_play"]["elo"] != 1200
    values = [record["value"] for record in stub_reports(project.reports, "parameter")]
    assert values.count(11) == 2
    assert len(stub_reports(project.reports, "reset")) > command.stdout.count("learns now")
    assert 0 < gauges(project)["Load.Policy.VersionLag.mean"]["max"] < 4
    assert not command.stderr


def test_sac_learns_a_python_environment_beside_its_updates(project, nodes):
    head, _ = nodes
    (project.folder / "guess.py").write_text(
        "import gymnasium, numpy\n"
        "class Guess(gymnasium.Env):\n"
        "    observation_space = gymnasium.spaces.Box(0, 3, (1,))\n"
        "    action_space = gymnasium.spaces.Discrete(2)\n"
        "    def reset(self, seed=None, options=None):\n"
        "        super().reset(seed=seed)\n"
        "        self.answer = self.np_random.integers(2)\n"
        "        return numpy.float32([self.answer + 2]), {}\n"
        "    def step(self, action):\n"
        "        return numpy.float32([2]), float(action == self.answer), True, False, {}\n"
    )
    hyper = {
        "buffer_size": 5000,
        "steps_per_update": 8,
        "learning_rate": 0.01,
        "init_entcoef": 0.01,
    }
    project.configure(
        name=None, trainer_type="sac", max_steps=20_000, hyperparameters=hyper, threaded=True
    )
    flags = ["--env", "py:guess:Guess", "--num-envs", 15, "--envs-per-worker", 8]
    with on_ray(project, head, *flags, "--stop-at-reward", 0.95, scene=None) as command:
        assert command.finish() == 0, command.stderr
    assert "it has reached --stop-at-reward" in command.stdout


def test_a_node_is_cut_off_and_the_scene_is_still_solved(project, nodes):
    head, second = nodes
    config = YAML(typ="safe").load(CONFIGS / "corridor.yaml")
    config["behaviors"]["Corridor"]["max_steps"] = FOREVER
    project.config.write_text(json.dumps(config))
    solved = measure("corridor")["Corridor"].solved

    def is_solved():
        rewards = [episode["reward"] for episode in stub_reports(project.reports, "episode")]
        return len(rewards) >= 100 and np.mean(rewards[-100:]) > solved

    stub = ["--report-episodes", "--step-delay", 0.01]
    flags = ["--num-envs", 4, "--collectors", 2]
    with on_ray(project, head, *flags, scene="corridor", stub=stub) as command:
        simulators = wait_for_simulators(project, second, 2)
        second.set_wire("down")
        assert not is_solved()
        command.wait_for(f"Node {second.host} is lost, and with it workers")
        wait_until(is_solved, "the scene is solved", timeout=120)
        wait_until_gone(simulators)

        second.power_off()
        second.set_wire("up")
        second.start_ray(cpus=1)
        wait_for_simulators(project, second, 2)
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 0
    (lost,) = project.exits()
    assert (lost["cause"]["code"], lost["cause"]["host"]) == ("node-lost", second.host)
    assert (project.run / "Corridor.onnx").exists()


def test_the_end_of_ray_on_the_trainers_node_is_named(project, nodes):
    head, _ = nodes
    project.configure(max_steps=FOREVER)
    with on_ray(project, head) as command:
        command.wait_for("Mean Reward")
        process_named("raylet", head).kill()
        assert command.finish() == 1
    head.power_off()
    # Newer releases of Ray end the trainer, and then its guardian says so.
    assert "[ray-unreachable; trainer, during step]" in command.stderr


def test_a_lost_node_is_named_before_ray_says_so_and_a_lost_head_ends_the_run(project, machines):
    head, second = machines
    for machine in machines:
        machine.power_off()
        machine.set_wire("up")
    for machine in machines:
        machine.start_ray(cpus=1)
    project.configure(max_steps=FOREVER)
    with on_ray(
        project, head, "--num-envs", 2, "--timeout-wait", 10, stub=["--step-delay", 0.02]
    ) as command:
        wait_for_simulators(project, second, 1)
        second.set_wire("down")
        command.wait_for("It is out of reach. [node-lost;")
        (store := process_named("gcs_server", head)).suspend()
        command.wait_for("Exported")
        store.resume()  # Else leaving Ray takes its full 15 s.
        assert command.finish() == 1
    head.power_off()
    second.power_off()
    assert "[ray-unreachable;" in command.stderr
    assert project.checkpoint()["step"] > 0


def test_auto_takes_in_a_node_that_joins_later(project, nodes):
    head, second = nodes
    second.power_off()
    project.configure(max_steps=FOREVER)
    with on_ray(project, head, "--num-envs", "auto", stub=["--step-delay", "0.001"]) as command:
        command.wait_for("Step: 250.")
        second.set_wire("up")
        second.start_ray(cpus=1, environment=IMPATIENT_WITH_THE_HEAD)
        wait_until(lambda: placed(project, second), "the new node has a collector")
        logs = project.run / "run_logs"
        wait_until(lambda: list(logs.glob("collector-*/Player-[2-9][05]0.log")), "it launches")
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 0
