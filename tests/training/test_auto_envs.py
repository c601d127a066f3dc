"""`--num-envs auto`: its search on a model of a machine, and its herd with real simulators."""

import os
import random
import re
import signal
import uuid

import pytest

from simherd import EventKind, Outcome, SettingsError, StopRequest, UnityPlayer, train
from simherd.cli.doctor_checks.build import _recommend_count
from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.elastic_herd import ElasticHerd
from simherd.herd.side_channel_router import SideChannelRouter
from simherd.settings.load import dump_yaml, load_settings
from simherd.side_channels import EnvironmentParametersChannel, RawBytesChannel
from simherd.training.scaling import capacity, scaler
from simherd.training.scaling.search import CountSearch, Tally
from tests.support import free_ports, is_gone, stub_reports, wait_until
from tests.training.runs import FOREVER


class Machine:
    """A step idles for `idle_s`, and takes CPU time in a simulator, for acting and for learning."""

    def __init__(self, idle_s, cpu_s, acting_s=1e-4, learning_s=1e-4, cores=8, fitting=1000):
        vars(self).update(locals())
        self.ids, self.paused, self.noise = [0], (), random.Random(0)
        self.search = CountSearch(self)

    def step_s(self, count):
        alone = self.idle_s + self.cpu_s + self.acting_s
        return max(alone / count, (self.cpu_s + self.acting_s) / self.cores, self.acting_s)

    def share_of_best(self):
        best = min(self.step_s(count) for count in range(1, min(self.fitting, 250) + 1))
        return (best + self.learning_s) / (self.step_s(len(self.ids)) + self.learning_s)

    def run(self, seconds):
        while seconds > 0:
            count = len(self.ids) - len(self.paused)
            steps = max(count, 0.02 // self.step_s(count))
            collecting = steps * self.step_s(count) * self.noise.uniform(0.9, 1.1)
            acting = min(steps * self.acting_s, collecting)
            self.search.note(
                tally := Tally(steps, collecting - acting, acting, steps * self.learning_s)
            )
            seconds -= tally.seconds

    def running(self):
        return self.ids

    def are_stepping(self):
        return True

    def add(self, count):
        self.ids = [*self.ids, *(added := range(len(self.ids), len(self.ids) + count))]
        return list(added)

    def pause(self, ids):
        self.paused = ids

    def retire(self, ids):
        self.ids = [each for each in self.ids if each not in ids]

    def room_in_memory(self):
        return self.fitting - len(self.ids)

    def watch_cores(self):
        pass

    def growth_that_fills_the_cores(self):
        return self.cores * self.step_s(len(self.ids)) / (self.cpu_s + self.acting_s)


@pytest.mark.parametrize(
    ("kind", "most", "limit"),
    [
        ({"idle_s": 0, "cpu_s": 0.005}, 12, "the simulators"),
        ({"idle_s": 0.05, "cpu_s": 0.005}, 120, "the simulators"),
        ({"idle_s": 0.05, "cpu_s": 0.001, "fitting": 6}, 6, "memory"),
        ({"idle_s": 0.01, "cpu_s": 0.0001, "acting_s": 0.001}, 16, "acting"),
        ({"idle_s": 0.01, "cpu_s": 0.001, "learning_s": 0.02}, 16, "learning"),
    ],
)
def test_the_search_comes_close_to_the_best_and_names_the_limit(kind, most, limit, said):
    machine = Machine(**kind)
    machine.run(600)
    assert machine.share_of_best() > 0.92
    assert len(machine.ids) <= most * 1.5
    assert f"The limit is {limit}:" in said.messages[-1]


@pytest.mark.parametrize(
    ("acting_s", "learning_s", "limit", "percent"),
    [(0.001, 0.0008, "acting", 100), (0.001, 0.0015, "learning", 60)],
)
def test_the_share_that_it_names_is_that_of_the_chosen_number(
    acting_s, learning_s, limit, percent, said
):
    """The time at the start, with few simulators, does not count towards it."""
    Machine(idle_s=0.05, cpu_s=0.0001, acting_s=acting_s, learning_s=learning_s).run(120)
    named = re.search(rf"The limit is {limit}: .* takes (\d+)%", said.messages[0])
    assert int(named[1]) == pytest.approx(percent, abs=4)


def test_it_follows_a_game_and_a_machine_that_get_slower():
    machine = Machine(idle_s=0.002, cpu_s=0.002)
    machine.run(1000)
    machine.idle_s = 0.02
    machine.run(60)
    many = len(machine.ids)
    assert machine.share_of_best() > 0.92
    machine.cores = 1
    machine.run(120)
    assert machine.share_of_best() > 0.92
    assert len(machine.ids) < many / 3


def test_it_notices_a_slowdown_at_any_moment_of_its_search():
    for seconds in range(2, 40, 2):
        machine = Machine(idle_s=0.002, cpu_s=0.002)
        machine.run(seconds)
        machine.idle_s = 0.02
        machine.run(25)
        assert machine.share_of_best() > 0.6, seconds


def test_simulators_whose_trial_a_failure_cuts_short_must_still_pay():
    machine = Machine(idle_s=0, cpu_s=0.005, cores=1)
    for _ in range(40):
        machine.run(1.5)
        machine.search.start_over()
    assert len(machine.ids) <= 2


def test_a_failure_does_not_end_the_rest_after_a_limit():
    machine = Machine(idle_s=0.05, cpu_s=0.001)
    machine.search.start_over("memory")
    machine.search.start_over()
    machine.run(30)
    assert machine.ids == [0]


def test_it_tries_again_a_minute_after_a_simulator_has_failed_to_start():
    machine = Machine(idle_s=0.05, cpu_s=0.001)
    machine.search.start_over("the number of processes")
    machine.run(90)
    assert len(machine.ids) > 1


def test_one_long_update_does_not_shrink_a_herd_that_pays():
    machine = Machine(idle_s=0.05, cpu_s=0.001, fitting=8)
    machine.run(60)
    machine.search.note(Tally(learning_s=300))
    machine.search.start_over()
    machine.run(15)
    assert len(machine.ids) == 8


def steps_from(herd, count):
    seen = []
    while len(seen) < count:
        for event in herd.poll(1):
            assert event.kind is EventKind.STEP, event.cause
            seen.append(event.worker_id)
            herd.act(event, {})
    return seen


def test_simulators_are_added_paused_and_dismissed(tmp_path):
    parameters = EnvironmentParametersChannel()
    parameters.set_float_parameter("gravity", 3)
    player = UnityPlayer("stub:balance", args=["--report", tmp_path], base_port=free_ports(2))
    with ElasticHerd([player] * 2, seed=1, side_channels=[parameters]) as herd:
        assert set(steps_from(herd, 5)) == {0}
        for _ in range(2):
            wait_until(lambda: steps_from(herd, 1) and not herd.is_dismissing, "it has gone")
            assert herd.add(5) == [1]
            wait_until(lambda: 1 in steps_from(herd, 1), "it steps")
            herd.pause([1])
            assert set(steps_from(herd, 30)) == {0}
            herd.pause([])
            wait_until(lambda: 1 in steps_from(herd, 1), "it goes on")
            pid = herd.workers[1].simulator_pid
            herd.dismiss(1)
            assert [worker.worker_id for worker in herd.workers] == [0]
            wait_until(lambda pid=pid: steps_from(herd, 1) and is_gone(pid), "it quits")
    assert len({each["seed"] for each in stub_reports(tmp_path, "handshake")}) == 3
    assert [each["value"] for each in stub_reports(tmp_path, "parameter")] == [3] * 3
    assert [each["code"] for each in stub_reports(tmp_path, "exit")] == [0] * 3


def test_an_added_simulator_that_cannot_start_does_not_end_the_herd():
    port = free_ports(2)
    broken = UnityPlayer("stub:balance", args=["--fault", "exit:3@launch"], base_port=port)
    with ElasticHerd([UnityPlayer("stub:balance", base_port=port), broken]) as herd:
        herd.add(1)
        (event,) = wait_until(lambda: [each for each in herd.poll(1) if each.cause], "it fails")
        assert event.outcome is Outcome.RETIRED
        herd.reset()
        assert steps_from(herd, 3)


def test_paused_simulators_go_on_when_the_only_other_one_hangs():
    port = free_ports(2)
    hangs = UnityPlayer("stub:balance", args=["--fault", "hang@5"], base_port=port)
    with ElasticHerd([hangs, UnityPlayer("stub:balance", base_port=port)]) as herd:
        sizer, steps = scaler.Scaler(herd), []
        herd.add(1)
        sizer.pause([1])

        def serve():
            for event in (events := herd.poll(0.1)):
                steps.append(event.worker_id)
                herd.act(event, {})
            sizer.note(events, waiting_s=0.001 if events else 0.1, acting_s=0.001)
            return steps.count(1) > 200

        wait_until(serve, "the paused one steps")
        assert not sizer.are_stepping()
        os.kill(herd.workers[0].simulator_pid, signal.SIGTERM)


def test_a_late_simulator_gets_the_opening_messages_but_none_of_those_that_it_missed():
    channel = RawBytesChannel(uuid.UUID(int=7))
    router = SideChannelRouter({0: [channel], 1: [channel]})
    router.set_dormant(1, True)
    for payload in (b"level", b"now"):
        channel.send_raw_data(payload)
        assert router.outgoing(0) == [(7, payload)]
    router.set_dormant(1, False)
    channel.send_raw_data(b"later")
    assert router.outgoing(1, replay=True) == [(7, b"level"), (7, b"later")]


def test_a_reset_voids_a_paused_step_and_one_that_failed_for_good_stays_retired():
    player = UnityPlayer("stub:balance", base_port=free_ports(2))
    with ElasticHerd([player] * 2, max_lifetime_restarts=0) as herd:
        herd.add(1)
        wait_until(lambda: 1 in steps_from(herd, 1), "it steps")
        herd.pause([1])
        wait_until(lambda: steps_from(herd, 1) and herd._withheld, "its step waits")
        herd.pause([])
        herd.reset()
        (event,) = wait_until(lambda: [e for e in herd.poll(1) if e.worker_id == 1], "it resets")
        assert event.first
        herd._reject(event, KnownFailure("nan-data", "It sent NaN."))
        wait_until(lambda: herd.poll(0.05) is not None and herd.workers[1].retired, "it fails")
        herd.dismiss(1)
        assert herd.add(1) == []


@pytest.mark.slow
def test_a_run_grows_and_when_memory_runs_short_it_shrinks_with_no_step_lost(
    tmp_path, said, monkeypatch
):
    def surplus(workers):
        return len(workers) * (sum(each.phase == "step" for each in workers) > 2)

    monkeypatch.setattr(capacity, "surplus_in_memory", surplus)
    monkeypatch.setattr(scaler, "_MEMORY_LOOK_S", 0.2)
    stop, reports = StopRequest(), tmp_path / "reports"

    def on_stats(summary):
        launched = len(stub_reports(reports, "start"))
        if launched > 2 and len(stub_reports(reports, "exit")) == launched - 1:
            stop.request()

    settings = {
        "trainer_type": "ppo",
        "max_steps": FOREVER,
        "summary_freq": 100,
        "time_horizon": 50,
    }
    arguments = ["--agents", 2, "--step-delay", 0.01, "--report", reports]
    player = UnityPlayer("stub:balance", args=arguments, base_port=free_ports(8))
    result = train(
        {"behaviors": {"3DBall": settings}},
        env=player,
        num_envs="auto",
        results_dir=tmp_path,
        on_stats=on_stats,
        stop=stop,
    )
    assert "has chosen 1 simulator. The limit is memory" in said.text
    assert not re.search("ENV_EXITED", (result.path / "run_logs" / "events.jsonl").read_text())
    decisions = {}
    for file in reports.iterdir():
        decisions[file] = max(
            map(int, re.findall(r'"agent_steps": ?(\d+)', file.read_text())), default=0
        )
    # Each agent's last decision has no outcome. The one that stayed also has open trajectories.
    assert result.steps["3DBall"] >= sum(decisions.values()) - 4 * len(decisions) - 2 * 50 - 100
    assert "num_envs: auto" in (result.path / "configuration.yaml").read_text()


def test_auto_is_read_from_a_file_and_needs_something_to_launch(tmp_path):
    (file := tmp_path / "config.yaml").write_text(
        "env_settings: {num_envs: Auto}\ndefault_settings: {}"
    )
    settings = load_settings(file).settings
    assert (settings.env_settings.is_auto, "num_envs: auto" in dump_yaml(settings)) == (True, True)
    assert load_settings(file, {"env_settings.num_envs": 3}).settings.env_settings.first_count == 3
    with pytest.raises(SettingsError, match="needs --env"):
        train(file)
    with pytest.raises(SettingsError, match="at least 1 and whole, or auto"):
        train(env="stub:balance", num_envs=0)
    file.write_text("env_settings: {num_envs: automatic}\ndefault_settings: {}")
    with pytest.raises(SettingsError, match="'automatic', but must be at least 1 and whole, or"):
        load_settings(file)
    file.write_text("env_settings: {num_envs: true}\ndefault_settings: {}")
    assert load_settings(file).settings.env_settings.num_envs == 1


def test_the_doctor_recommends_whole_workers():
    assert _recommend_count(8.0, 2, envs_per_worker=4).data == {"num_envs": 12, "limit": "memory"}


def test_a_written_configuration_leaves_threaded_to_the_recipe(tmp_path):
    config = {"behaviors": {"A": {}, "B": {"threaded": False}}, "default_settings": {}}
    settings = load_settings(config, {"simherd.recipe": "fast"}).settings
    (file := tmp_path / "configuration.yaml").write_text(dump_yaml(settings))
    again = load_settings(file).settings
    is_set = ["threaded" in again.for_behavior(name).model_fields_set for name in "ABC"]
    assert (again, is_set) == (settings, [False, True, False])
