"""A run that loses a simulator and then a worker, and must go on to solve. A part of `failures`."""

import signal
import time

from benchmarks.command import Bar
from benchmarks.records import Record
from benchmarks.solving import solved_bar
from benchmarks.trainers import CONFIGS, ENDLESS, SIMHERD, Run, read_config, training
from tests.support import is_gone

_SIMULATORS = 4
_STEPS_BETWEEN = 20_000


def kill_and_solve() -> list[Bar]:
    config = read_config(CONFIGS / "ppo" / "balance.yaml", ENDLESS)
    with training(SIMHERD, config, simulators=_SIMULATORS, stub_flags=["--report-episodes"]) as run:
        run.require_stepping(_SIMULATORS)
        bars = _kill(run, 1, "simulator", signal.SIGSEGV) + _kill(run, 2, "worker", signal.SIGKILL)
        return [*bars, solved_bar(run, "balance", since=time.time())]


def _kill(run: Run, worker_id: int, process: str, number: signal.Signals) -> list[Bar]:
    due = run.agent_steps() + _STEPS_BETWEEN
    run.require(lambda: run.agent_steps() > due, f"it has reached step {due}")
    before = _connections(run)
    earlier_exits, earlier_lines = len(run.events("ENV_EXITED")), len(run.lines)
    struck = time.time()
    victim = before.pop(worker_id)
    run.member(victim["simulator_pid" if process == "simulator" else "pid"]).send_signal(number)
    run.require(
        lambda: (
            (successor := _connections(run)[worker_id]) != victim
            and successor["simulator_pid"] in run.steps_by_simulator()
        ),
        f"worker {worker_id} steps again",
    )

    exits = [
        f"{event['cause']['process']} {event['worker_id']}, {event['cause']['signal']}"
        for event in run.events("ENV_EXITED")[earlier_exits:]
    ]
    printed = any(number.name in line.text for line in run.lines[earlier_lines:])
    told = "; ".join(exits) + (", printed" if printed else ", not printed")
    expected = f"{process} {worker_id}, {number.name}, printed"

    after = _connections(run)
    were_reset = {int(reset["source"]) for reset in run.reports("reset") if reset["time"] > struck}
    untouched = sum(
        after[other] == connection
        and not any(is_gone(connection[key]) for key in ("pid", "simulator_pid"))
        and connection["simulator_pid"] not in were_reset
        for other, connection in before.items()
    )
    return [
        Bar(f"Killed {process}: event and console", told, expected, told == expected),
        Bar(
            f"Killed {process}: others with the same pids and generation, and no reset",
            str(untouched),
            str(len(before)),
            untouched == len(before),
        ),
    ]


def _connections(run: Run) -> dict[int, Record]:
    """Each worker's latest."""
    return {event["worker_id"]: event for event in run.events("CONNECTED")}
