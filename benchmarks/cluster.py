"""What collecting through Ray costs, and where a cluster stops scaling. Needs network namespaces.

overhead: whole training on slow simulators, with the local collector and with `--ray` on the same
machine, in turn. Steps are counted as in `throughput`. Each figure is the median of `--repeats`.

solving: agent steps to solve `balance` with 4 simulators, under the local collector and under two
on Ray; the median of `--repeats` seeds.

costs: the trainer is on a head with no CPUs for collectors, and one collector on a second node, so
all that they exchange crosses one wire. Its bytes, with TCP's and Ray's own, are read from the
interface. The trainer's time is that of timers.json: learning, advantages and transport, during
which it takes no rollouts. It shares its cores with the simulators here, so its own node would be
somewhat faster.
"""

import sys
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from benchmarks.solving import solved_rewards
from benchmarks.steps_to_solve import MOST_STEPS_RATIO, measure, median_steps
from benchmarks.throughput import WORKLOADS, Workload, config_of, stepping_rate
from benchmarks.trainers import CONFIGS, SIMHERD, Run, read_config, training
from tests.cluster.network import RAY_ADDRESS, Machine, share_token, two_machines, why_no_namespaces

LEAST_SHARE = 0.8
_PARTS = ("overhead", "solving", "costs")
_GIGABIT = 125e6
_BY_NAME = {workload.name: workload for workload in WORKLOADS}
_SLOW = {
    "16 simulators, each step idle for 10 ms": _BY_NAME["slow-16"]._replace(updates=15),
    "8 simulators, each step idle for 50 ms": _BY_NAME["slow-16"]._replace(
        simulators=8, stub_flags=_BY_NAME["slow-16"].stub_flags.replace("0.01", "0.05"), updates=4
    ),
}
_COSTED = ("small-4", "crowded", "large", "camera", "sac")


class Costs(NamedTuple):
    """For one agent step."""

    bytes_in: float
    bytes_out: float
    learning_s: float
    transport_s: float


def _training(machine: Machine, workload: Workload, *flags: str):
    trainer = SIMHERD._replace(prefix_in=machine.prefix_in)
    config = config_of(workload, workload.updates)
    stub_flags = workload.stub_flags.split()
    return training(
        trainer, config, simulators=workload.simulators, flags=flags, stub_flags=stub_flags
    )


def _finish(run: Run) -> None:
    run.require(run.has_ended, "it has trained", seconds=900)
    if run.process.returncode or run.events("ENV_EXITED"):
        raise run.error("it did not train undisturbed")


def steps_per_s(machine: Machine, workload: Workload, *flags: str) -> float:
    with _training(machine, workload, *flags) as run:
        _finish(run)
        return stepping_rate(run.reports("progress"))


def costs(head: Machine, workload: Workload) -> Costs:
    with _training(head, workload, "--ray", RAY_ADDRESS) as run:
        run.require_stepping(workload.simulators)
        before = head.bytes_on_wire()
        _finish(run)
        sent = (now - then for now, then in zip(head.bytes_on_wire(), before, strict=True))
        seconds = run.seconds_by_timer()
        learning = seconds["learning"] + seconds["advantages"]
        totals = (*sent, learning, seconds["transport"])
        return Costs(*(total / run.agent_steps() for total in totals))


def _overhead(machine: Machine, repeats: int) -> tuple[list[Bar], dict[str, list[float]]]:
    bars, figures = [], {}
    for name, workload in _SLOW.items():
        rates = [
            [steps_per_s(machine, workload, *flags) for flags in ((), ("--ray",))]
            for _ in range(repeats)
        ]
        note(f"{name}, local and through Ray: {rates}")
        local, on_ray = figures[name] = [median(each) for each in zip(*rates, strict=True)]
        measured = f"{on_ray:,.0f} / {local:,.0f} = {on_ray / local:.0%}"
        what = f"{name}: agent steps/s, Ray / local"
        bars.append(
            Bar(what, measured, f"at least {LEAST_SHARE:.0%}", on_ray / local >= LEAST_SHARE)
        )
    return bars, figures


def _solving(machine: Machine, seeds: int) -> Bar:
    trainer = SIMHERD._replace(prefix_in=machine.prefix_in)
    scene = "balance", read_config(CONFIGS / "ppo" / "balance.yaml"), solved_rewards("balance")

    def steps(*flags: str) -> float:
        each = [measure(trainer, *scene, seed, 4, flags) for seed in range(1, seeds + 1)]
        machine.power_off()  # What a killed Ray leaves behind.
        return median_steps(each)

    local, on_ray = steps(), steps("--ray", "--collectors", "2")
    measured = f"{on_ray:,.0f} / {local:,.0f} = {on_ray / local:.2f}x"
    bar = f"at most {MOST_STEPS_RATIO}x"
    return Bar("Steps to solve, Ray / local", measured, bar, on_ray / local <= MOST_STEPS_RATIO)


def _print_costs(by_workload: dict[str, Costs]) -> None:
    header = ["Workload", "Bytes in", "Bytes out", "Learning (µs)", "Transport (µs)"]
    header += ["The trainer's limit (steps/s)", "A gigabit's limit (steps/s)"]
    rows = [
        [
            name,
            *(f"{size:,.0f}" for size in each[:2]),
            *(f"{1e6 * seconds:,.0f}" for seconds in each[2:]),
            f"{1 / sum(each[2:]):,.0f}",
            f"{_GIGABIT / max(each[:2]):,.0f}",
        ]
        for name, each in by_workload.items()
    ]
    print_table(header, rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("cluster", __doc__, has_peer=False)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--repeats", type=positive_int, default=3)
    options = parser.parse_args(argv)
    if reason := why_no_namespaces():
        parser.error(reason)
    bars, figures = [], {}
    with two_machines() as (head, second):
        if "overhead" in options.parts:
            bars, figures["overhead"] = _overhead(head, options.repeats)
        if "solving" in options.parts:
            bars.append(_solving(head, options.repeats))
        if "costs" in options.parts:
            share_token(head, second)
            head.start_ray(cpus=0)
            second.start_ray(cpus=2)
            figures["costs"] = {name: costs(head, _BY_NAME[name]) for name in _COSTED}
            _print_costs(figures["costs"])
    return conclude(bars, figures, options.json)


if __name__ == "__main__":
    sys.exit(main())
