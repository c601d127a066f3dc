"""Quotas, and what a replacement is given."""

import uuid

import pytest

from simherd import EnvExitedError, Outcome
from simherd.herd.restart_budget import RestartBudget
from simherd.side_channels import (
    EngineConfigurationChannel,
    EnvironmentParametersChannel,
    RawBytesChannel,
)
from tests.herd.driving import Driver, faults, stub
from tests.support import read_jsonl


@pytest.mark.parametrize(
    ("lifetime", "per_minute", "failures_at", "delays"),
    [
        (2, -1, [0, 0, 0, 999], [0, 0, None, None]),
        (0, 1, [0], [None]),
        (-1, 0, [0], [None]),
        (-1, -1, [0] * 50, [0] * 50),
        (-1, 1, [0, 10, 70, 500], [0, 50, 50, 0]),
        (-1, 2, [0, 10, 20, 65, 300], [0, 0, 40, 5, 0]),
        (2, 1, [0, 1, 61], [0, 59, None]),
    ],
)
def test_rate_limit_delays_and_lifetime_quota_retires(lifetime, per_minute, failures_at, delays):
    budget = RestartBudget(lifetime, per_minute, 60)
    assert [budget.claim(now) for now in failures_at] == delays
    assert budget.used == sum(delay is not None for delay in delays)


def test_replacement_gets_a_new_seed_and_the_current_state(tmp_path):
    engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
    raw = RawBytesChannel(uuid.uuid4())
    engine.set_configuration_parameters(time_scale=5)
    parameters.set_float_parameter("gravity", 1)
    raw.send_raw_data(b"\x01")

    def received(pid):
        records = read_jsonl(tmp_path / f"{pid}.jsonl")
        keys = {"handshake": "seed", "engine": "value", "parameter": "value"}
        keys["side_channel"] = "payload"
        return {
            event: [record[key] for record in records if record["event"] == event]
            for event, key in keys.items()
        }

    sources = [stub("--report", tmp_path, *faults("exit:1@4")), stub("--report", tmp_path)]
    channels = [engine, parameters, raw]
    with Driver(sources, tmp_path / "logs", seed=7, side_channels=channels) as run:
        run.until(lambda: len(run.unanswered) == 2)
        original, bystander = (worker.simulator_pid for worker in run.herd.workers)
        parameters.set_float_parameter("gravity", 2)
        run.next_exit()
        raw.send_raw_data(b"\x02")
        event = run.held_step()
        run.step(1)
        replacement = run.info().simulator_pid

    assert (event.generation, event.first) == (1, True)
    assert [list(received(pid).values()) for pid in (original, bystander, replacement)] == [
        [[7], [5], [1, 2], ["01"]],
        [[8], [5], [1, 2], ["01", "02"]],
        [[9], [5], [2], ["02"]],
    ]


def test_workers_retire_and_the_last_ends_the_run(tmp_path):
    source = stub(*faults("exit:1@3"))
    with Driver([source] * 2, tmp_path, max_lifetime_restarts=1) as run:
        outcomes = [run.next_exit([worker_id]).outcome for worker_id in (0, 0, 1, 1)]
        assert outcomes == [Outcome.RESTARTING, Outcome.RETIRED, Outcome.RESTARTING, Outcome.FATAL]
        retired = run.info()
        assert (retired.retired, retired.restarts, retired.pid) == (True, 1, None)
        with pytest.raises(EnvExitedError, match="exited with code 1"):
            run.poll()


def test_rate_limit_holds_a_restart_back(tmp_path):
    with Driver([stub(*faults("exit:1@2"))], tmp_path, restarts_rate_limit_period_s=3600) as run:
        assert run.next_exit().restart_in == 0
        event = run.next_exit()
        run.idle(0.1)
        assert event.outcome is Outcome.RESTARTING
        assert 3000 < event.restart_in < 3600
        assert (run.info().pid, run.info().retired) == (None, False)
