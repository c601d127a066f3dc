"""The speed of `--num-envs auto`, as a share of that of the best fixed number of simulators.

Each run trains with 3DBall's hyperparameters, and is timed over whole updates. A fixed number is
timed from when all its simulators step. `auto` is timed from `--settle` seconds after its start,
for at least a minute, which includes the trials that it goes on making. A shorter time would mostly
show whether one launch fell into it. In the hungry scene, each simulator takes a tenth of the
memory that is free, and the fixed numbers go up to the most that fit.
"""

import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from benchmarks.throughput import WORKLOADS, config_of
from benchmarks.trainers import ENDLESS, SIMHERD, Run, training

LEAST_SHARE = 0.9
_LEAST_SECONDS_OF_AUTO = 60
_SMALL = "--scene load --agents 12 --observations 8 --continuous 2"


class Scene(NamedTuple):
    """The stub's flags, and the fixed numbers to try."""

    name: str
    stub_flags: str
    counts: tuple[int, ...]


def scenes() -> list[Scene]:
    tenth = psutil.virtual_memory().available // 10 >> 20
    return [
        Scene("fast", _SMALL, (2, 4, 8, 16, 32)),
        Scene("slow", f"{_SMALL} --step-delay 0.02", (48, 64, 96, 128)),
        Scene("hungry", f"{_SMALL} --step-delay 0.02 --memory {tenth}", (4, 8)),
    ]


def speed_of(run: Run, buffer_size: int, seconds: float) -> float:
    """Ends at the same point between two updates as it began."""
    started, first = time.monotonic(), run.agent_steps()
    run.watch(lambda: False, seconds)
    buffers = (run.agent_steps() - first) // buffer_size + 1
    run.require(lambda: run.agent_steps() >= first + buffers * buffer_size, "a buffer is full")
    return (run.agent_steps() - first) / (time.monotonic() - started)


def measure(scene: Scene, count: int | str, settle_s: float, seconds: float) -> tuple[float, str]:
    """Returns the agent steps per second, and what `auto` has last said."""
    config = config_of(next(each for each in WORKLOADS if each.name == "small-1"), 1)
    config["default_settings"]["max_steps"] = ENDLESS
    with training(SIMHERD, config, simulators=count, stub_flags=scene.stub_flags.split()) as run:
        run.require_stepping(count if isinstance(count, int) else 1)
        run.watch(lambda: False, 2 if isinstance(count, int) else settle_s)
        speed = speed_of(run, config["default_settings"]["hyperparameters"]["buffer_size"], seconds)
        said = [
            line.text.partition("has chosen ")[2] for line in run.lines if "chosen" in line.text
        ]
    note(f"{scene.name}, {count}: {speed:,.0f} agent steps/s. {' Then '.join(said)}")
    return speed, said[-1].partition(":")[0] if said else "still searching"


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("auto_envs", __doc__, has_peer=False)
    names = [scene.name for scene in scenes()]
    parser.add_argument("--scenes", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=positive_int, default=20, help="for each timing")
    parser.add_argument("--settle", type=positive_int, default=40, metavar="SECONDS")
    options = parser.parse_args(argv)
    rows, bars = [], []
    for scene in (each for each in scenes() if each.name in options.scenes):
        fixed = {count: measure(scene, count, 0, options.seconds)[0] for count in scene.counts}
        seconds = max(options.seconds, _LEAST_SECONDS_OF_AUTO)
        speed, choice = measure(scene, "auto", options.settle, seconds)
        listed = "; ".join(f"{count}: {each:,.0f}" for count, each in fixed.items())
        rows.append([scene.name, listed, f"{speed:,.0f}", choice])
        share = speed / max(fixed.values())
        what = f"{scene.name}: auto / the best fixed number"
        bars.append(Bar(what, f"{share:.1%}", f"at least {LEAST_SHARE:.0%}", share >= LEAST_SHARE))
    print_table(["Scene", "Fixed numbers", "auto", "Its choice"], rows)
    return conclude(bars, {"rows": rows}, options.json)


if __name__ == "__main__":
    sys.exit(main())
