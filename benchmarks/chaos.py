"""Thousands of random faults into one `simherd learn` run, which must name each and still learn.

Eight simulators train `balance` with quotas off, a short timeout and no end of steps. After the
first update, faults come in bursts, to three workers at a time. A burst opens with a signal to a
running simulator or worker. Up to three of the relaunches that follow then fail too: at launch, in
the handshake, in the reset or at an early step, by a signal, a hang (SIGSTOP), a quit or an exit,
or by bad data (NaN, exploding values, a huge reward, a cut stat, garbage) or a flooded log.
`mid-message` means that the other end is frozen first, so the exchange is cut off unfinished.
After every 100 bursts the whole job is suspended for longer than the timeout, and a stray client
floods one worker's port. Neither may cost a simulator.

Each fault must yield one ENV_EXITED line in events.jsonl, for its worker and generation, with the
right process, phase, code, signal and exit code, and there must be no other. The 100 episodes that
solve the scene must end after the last fault. Descriptors, resident memory and processes of the
whole tree are compared before and after. Then Ctrl-C must end the run and leave nothing behind.
The seed fixes the faults; which worker gets them also depends on timing.
"""

import contextlib
import itertools
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.chaos_disturbances import ping_without_reading, suspend_and_wake
from benchmarks.chaos_injector import Injector, write_player
from benchmarks.chaos_plan import Fault, bursts
from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from benchmarks.records import Record
from benchmarks.solving import solved_bar
from benchmarks.trainers import CONFIGS, ENDLESS, SIMHERD, Run, read_config, training

MOST_MEMORY_GROWTH = 0.05
MOST_LOGS_MB = 500
_QUOTAS_OFF = ("--max-lifetime-restarts=-1", "--restarts-rate-limit-n=-1")
_WARM_UP_STEPS = 20_000  # Past the first update, which allocates for good.
_BURSTS_IN_A_ROUND = 100
_PAST_THE_TIMEOUT_S = 3
_FOOTPRINT_SAMPLES = 5
_ORPHAN_GRACE_S = 5.0


class Footprint(NamedTuple):
    """What a run's processes hold at one moment."""

    descriptors: int
    memory_mb: int
    processes: int


def footprint(run: Run) -> Footprint:
    """The least of a few samples, as files are open for a moment while a run saves."""
    samples = []
    for _ in range(_FOOTPRINT_SAMPLES):
        tree = run.tree()
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = sum(process.memory_info().rss for process in tree)
            # Zombies count: one that is never reaped is a leak too.
            processes = 1 + len(run.process.children(recursive=True))
            samples.append((sum(p.num_fds() for p in tree), round(memory / 1e6), processes))
        run.watch(run.has_ended, 0.1)
    return Footprint(*map(min, zip(*samples, strict=True)))


def discrepancies(injected: Mapping[tuple[int, int], Fault], exits: Sequence[Record]) -> list[str]:
    """Everything in which the ENV_EXITED events differ from the faults."""
    unmatched, found = dict(injected), []
    for event in exits:
        where, cause = (event["worker_id"], event["generation"]), event["cause"]
        if (fault := unmatched.pop(where, None)) is None:
            found.append(f"An event without a fault, in worker {where[0]}: {cause['summary']}")
            continue
        wrong = [
            f"{key} {cause[key]} in place of {value}"
            for key, value in fault.expected_cause.items()
            if cause[key] != value
        ]
        if wrong:
            found.append(f"{fault}: {', '.join(wrong)}: {cause['summary']}")
    return found + [f"{fault}: no event" for fault in unmatched.values()]


def footprint_bars(before: Footprint, after: Footprint) -> list[Bar]:
    descriptors, memory, processes = (f"{a} to {b}" for a, b in zip(before, after, strict=True))
    most_memory = before.memory_mb * (1 + MOST_MEMORY_GROWTH)
    return [
        Bar("Descriptors", descriptors, "no more", after.descriptors <= before.descriptors),
        Bar(
            "Memory (MB)",
            memory,
            f"at most +{MOST_MEMORY_GROWTH:.0%}",
            after.memory_mb <= most_memory,
        ),
        Bar("Processes", processes, "the same", after.processes == before.processes),
    ]


def _print_faults(faults: Sequence[Fault]) -> None:
    def when(fault: Fault) -> str:
        return "early step" if fault.moment.isdecimal() else fault.moment

    counts = Counter((f"{f.target}: {f.what}", when(f)) for f in faults)
    kinds, moments = (sorted(set(names)) for names in zip(*counts, strict=True))
    print_table(["Faults", *moments], [[k, *(counts[k, m] for m in moments)] for k in kinds])


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("chaos", __doc__)
    parser.add_argument("--faults", type=positive_int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--simulators", type=positive_int, default=8)
    parser.add_argument("--at-once", type=positive_int, default=3, help="bursts that may overlap")
    parser.add_argument("--timeout-wait", type=positive_int, default=5, metavar="SECONDS")
    parser.add_argument("--no-solving", action="store_true", help="stop after the last fault")
    options = parser.parse_args(argv)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        run = stack.enter_context(
            training(
                SIMHERD,
                read_config(CONFIGS / "ppo" / "balance.yaml", ENDLESS),
                simulators=options.simulators,
                seed=options.seed,
                env=write_player(folder),
                flags=[*_QUOTAS_OFF, f"--timeout-wait={options.timeout_wait}"],
                stub_flags=["--report-episodes"],
            )
        )
        run.require_stepping(options.simulators)
        run.require(lambda: run.agent_steps() > _WARM_UP_STEPS, "it is warm")
        before = footprint(run)
        injector = Injector(run, folder, options.simulators, options.seed)
        began = time.time()
        plan = bursts(options.faults, options.seed)
        while some := list(itertools.islice(plan, _BURSTS_IN_A_ROUND)):
            injector.carry_out(some, options.at_once)
            suspend_and_wake(run, options.timeout_wait + _PAST_THE_TIMEOUT_S)
            ping_without_reading(run)
            note(f"{len(injector.injected)} faults so far; {footprint(run)}")
        ended = time.time()
        note(f"{options.faults} faults in {ended - began:.0f} s")
        solved = [] if options.no_solving else [solved_bar(run, "balance", since=ended)]
        after = footprint(run)
        exit_code = run.interrupt()
        left = len(run.survivors(_ORPHAN_GRACE_S))
        exits = run.events("ENV_EXITED")
        logs_mb = sum(file.stat().st_size for file in run.results.glob("run_logs/*")) / 1e6

    _print_faults(list(injector.injected.values()))
    if wrong := discrepancies(injector.injected, exits):
        print_table(["Discrepancy"], [[line] for line in wrong])
    bars = [
        Bar(
            "ENV_EXITED events", str(len(exits)), str(options.faults), len(exits) == options.faults
        ),
        Bar("Missing, extra or wrong causes", str(len(wrong)), "0", not wrong),
        *solved,
        *footprint_bars(before, after),
        Bar(
            "Logs on disk (MB)",
            f"{logs_mb:.0f}",
            f"at most {MOST_LOGS_MB}",
            logs_mb <= MOST_LOGS_MB,
        ),
        Bar("Exit code after Ctrl-C", str(exit_code), "0", exit_code == 0),
        Bar("Processes left behind", str(left), "0", not left),
    ]
    figures = {"seed": options.seed, "seconds": ended - began, "discrepancies": wrong}
    figures |= {"before": before._asdict(), "after": after._asdict()}
    return conclude(bars, figures, options.json)


if __name__ == "__main__":
    sys.exit(main())
