"""Whether the trainer's cost per step stays level with more simulators, and its memory with time.

simulators: the trainer process's CPU time per agent step, over five updates of `throughput`'s small
workload once every simulator has stepped, with 64 simulators against 8.

memory: that workload on 2 simulators whose agents return under a new id after every 20 steps, for
ten times its usual 11 updates. Compared is the peak resident memory of all processes during the
last tenth of the run and during the first.
"""

import sys
from collections.abc import Sequence

from benchmarks.command import Bar, conclude, new_parser
from benchmarks.throughput import WORKLOADS, config_of
from benchmarks.trainers import SIMHERD, Run, training

MOST_GROWTH = 1.03
_WORKLOAD = next(workload for workload in WORKLOADS if workload.name == "small-4")
_BUFFER = 12_000
_CONFIG = config_of(_WORKLOAD, updates=10_000)


def _advance(run: Run, steps: int) -> int:
    """Returns the peak of all resident memory meanwhile."""
    goal, peak = run.agent_steps() + steps, 0
    while not run.watch(lambda: run.agent_steps() >= goal, 0.5):
        if run.has_ended():
            raise run.error("the run ended early")
        peak = max(peak, sum(process.memory_info().rss for process in run.tree()))
    return peak


def trainer_seconds_per_step(simulators: int) -> float:
    # With a horizon of 1,000, 64 simulators would hand over nothing for 64 updates' worth of steps.
    flags = [*_WORKLOAD.stub_flags.split(), "--episode-length", "20"]
    with training(SIMHERD, _CONFIG, simulators=simulators, stub_flags=flags) as run:
        run.require_stepping(simulators)
        _advance(run, 2 * _BUFFER)
        (trainer,) = run.process.children()
        seconds, steps = sum(trainer.cpu_times()[:2]), run.agent_steps()
        _advance(run, 5 * _BUFFER)
        return float((sum(trainer.cpu_times()[:2]) - seconds) / (run.agent_steps() - steps))


def first_and_last_memory() -> tuple[int, int]:
    flags = [*_WORKLOAD.stub_flags.split(), "--episode-length", "20", "--new-ids"]
    with training(SIMHERD, _CONFIG, simulators=2, stub_flags=flags) as run:
        run.require_stepping(2)
        peaks = [_advance(run, _WORKLOAD.updates * _BUFFER) for _ in range(10)]
    return peaks[0], peaks[-1]


def main(argv: Sequence[str] | None = None) -> int:
    options = new_parser("scale", __doc__, has_peer=False).parse_args(argv)
    few, many = (1e6 * trainer_seconds_per_step(count) for count in (8, 64))
    first, last = (size / 1e6 for size in first_and_last_memory())
    bars = [
        Bar(
            "Trainer time a step, 8 and 64 simulators",
            f"{few:.0f} and {many:.0f} µs",
            "no more",
            many <= few,
        ),
        Bar(
            "Memory, first and last tenth",
            f"{first:.0f} and {last:.0f} MB",
            f"within {MOST_GROWTH - 1:.0%}",
            last <= MOST_GROWTH * first,
        ),
    ]
    return conclude(bars, {"microseconds": [few, many], "megabytes": [first, last]}, options.json)


if __name__ == "__main__":
    sys.exit(main())
