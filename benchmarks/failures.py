"""What happens when something dies: under both trainers, and in detail under simherd.

side-by-side: each fault strikes a two-simulator run of each trainer, with --timeout-wait 10. The
user counts as told at the first warning, error or exception printed, timed from the fault, or from
the command where the fault prevents the start. The cause counts as named if any line names it
before we press Ctrl-C. Orphans are the run's processes that are left 5 s after the trainer has
ended; one that does not end on Ctrl-C is killed. What mlagents-learn prints after a killed worker
or a wrong path depends on a race, so its rows can differ between runs.

delay: in an EnvManager that is polling two stepping simulators, another thread sends SIGKILL at a
random instant. The clock runs from just before the signal until `poll` returns the event.

solve: a four-simulator `simherd learn` on `balance` loses a simulator, and later a worker. Each
signal must be named, the other workers must keep their pids and generations and get no reset, and
100 episodes that end after the second kill must solve the scene.
"""

import sys
from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.command import (
    Bar,
    conclude,
    new_parser,
    note,
    positive_int,
    print_table,
    required_peer,
)
from benchmarks.kill_and_solve import kill_and_solve
from benchmarks.notice_delay import measure_delays
from benchmarks.side_by_side import FAULTS, SIMULATORS, Outcome, can_stage, observe
from benchmarks.trainers import SIMHERD, Trainer

LONGEST_DELAY_S = 0.1
_PARTS = ("side-by-side", "delay", "solve")


def side_by_side(
    peer: Trainer, names: Sequence[str], patience_s: float
) -> tuple[list[Bar], dict[str, Any]]:
    outcomes: dict[tuple[str, str], Outcome] = {}
    for name in names:
        for trainer in (peer, SIMHERD):
            note(f"{name} under {trainer.name}")
            outcomes[name, trainer.name] = observe(trainer, FAULTS[name], patience_s)
    print_table(
        ["Fault", "Trainer", "Told after", "Cause named", "Training went on", "Orphans", "Line"],
        [[*key, *_cells(outcome)] for key, outcome in outcomes.items()],
    )
    ours = {name: outcomes[name, SIMHERD.name] for name in names}
    named = sum(outcome.named for outcome in ours.values())
    orphans = sum(outcome.orphans for outcome in ours.values())
    recoveries = [ours[name].stepping == SIMULATORS for name in names if FAULTS[name].survivable]
    bars = [
        Bar("Causes that simherd named", str(named), str(len(names)), named == len(names)),
        Bar("Full recoveries", str(sum(recoveries)), str(len(recoveries)), all(recoveries)),
        Bar("Orphans of simherd", str(orphans), "0", not orphans),
    ]
    rows = [
        {"fault": fault, "trainer": trainer, **outcome._asdict()}
        for (fault, trainer), outcome in outcomes.items()
    ]
    return bars, {"side_by_side": rows}


def _cells(outcome: Outcome) -> list[object]:
    return [
        "not told" if outcome.told_after_s is None else f"{outcome.told_after_s:.2f} s",
        "yes" if outcome.named else "no",
        f"with {outcome.stepping} of {SIMULATORS}" if outcome.stepping else "no",
        f"{outcome.orphans}, as Ctrl-C failed" if outcome.had_to_be_killed else outcome.orphans,
        f"`` {outcome.line} ``" if outcome.line else "",
    ]


def delays(kills: int) -> tuple[list[Bar], dict[str, Any]]:
    measured = {process: measure_delays(process, kills) for process in ("simulator", "worker")}
    bars = [
        Bar(
            f"From a {process}'s death to its event, {kills} kills",
            f"median {1000 * median(seconds):.1f} ms, max {1000 * max(seconds):.1f} ms",
            f"max {1000 * LONGEST_DELAY_S:.0f} ms",
            max(seconds) <= LONGEST_DELAY_S,
        )
        for process, seconds in measured.items()
    ]
    return bars, {"delays_s": measured}


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("failures", __doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--kills", type=positive_int, default=20, help="of each kind (20)")
    parser.add_argument(
        "--patience", type=positive_int, default=30, metavar="SECONDS", help="for each wait (30)"
    )
    options = parser.parse_args(argv)

    results = []
    if "side-by-side" in options.parts:
        peer = required_peer(parser, options.peer)
        if impossible := [name for name in options.faults if not can_stage(FAULTS[name])]:
            parser.error(f"{impossible[0]} needs a C compiler, `cc`; or choose --faults")
        results.append(side_by_side(peer, options.faults, options.patience))
    if "delay" in options.parts:
        results.append(delays(options.kills))
    if "solve" in options.parts:
        results.append((kill_and_solve(), {}))
    bars = [bar for each, _ in results for bar in each]
    figures = {key: value for _, each in results for key, value in each.items()}
    return conclude(bars, figures, options.json)


if __name__ == "__main__":
    sys.exit(main())
