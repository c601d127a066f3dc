"""Agent steps per second of whole training, and the memory that it takes.

Both trainers run in turn on the same stub and YAML, with max_steps set to `--updates` buffers and
a half. The simulators count the steps. The clock runs from when each has been answered to their
last count, which they write four times a second: updates are included, start-up and the final
export are not. Gradient steps come from Adam's state in each trainer's checkpoint. Memory is the
PSS of the whole process tree, simulators included, sampled once a second. With `--repeats`, each
figure is a median. Use an idle machine: other processes take cores, and share pages. On a virtual
machine, "stolen" is the share of CPU time that its host gave to others; speeds fall fast with it.
A second table splits the wall time of simherd's agent step, by the run's timers.json.

With `--against`, the other trainer is another install of simherd, such as an earlier release, and
each workload must keep 95% of that one's speed. A machine's own speed drifts by more than 5%, so
both run at once and take turns of 0.2 s, each suspended during the other's. A large
update then finds the cores busy and takes fewer, so only the ratios mean anything.
`--without-recording` compares in the same way with `--record-limit 0`, and allows a loss of 3%.
"""

import compileall
import contextlib
import io
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

import simherd as package
from benchmarks.command import (
    Bar,
    conclude,
    new_parser,
    note,
    positive_int,
    print_table,
    required_peer,
)
from benchmarks.records import Record
from benchmarks.trainers import PEER_NAME, SIMHERD, Run, Trainer, read_config, training
from benchmarks.turns import on_own_clock, take_turns

FEWEST_UPDATES = 10
GRADIENT_STEP_TOLERANCE = 0.05
MOST_WORKER_MB = 50
LEAST_SHARE_OF_EARLIER_SPEED, LEAST_SHARE_WHILE_RECORDING = 0.95, 0.97
_SAMPLE_EVERY_S, _BETWEEN_COUNTS_S = 1.0, 0.25
MOST_WAITING = 0.12
_MB = 1e6


class Workload(NamedTuple):
    """One row of the table: a scene, its hyperparameters, and the least speedup."""

    name: str
    config: str
    """In benchmarks/workloads.yaml."""
    simulators: int
    stub_flags: str
    least_speedup: float
    updates: int = FEWEST_UPDATES + 1
    is_threaded: bool = False
    """If so, only simherd runs it, and the bar is the share of time that the simulator waits."""


_SMALL = "--scene load --agents 12 --observations 8 --continuous 2"
_BLOCKS = "--scene load --observations 32 --branches 3,3 --agents"
WORKLOADS = (
    Workload("balance", "3DBall", 4, "--scene balance", 4.0),
    Workload("small-1", "3DBall", 1, _SMALL, 8.0),
    Workload("small-4", "3DBall", 4, _SMALL, 11.0),
    Workload("slow-1", "3DBall", 1, f"{_SMALL} --step-delay 0.005", 1.5),
    Workload("overlap", "3DBall", 1, f"{_SMALL} --step-delay 0.005", 0, is_threaded=True),
    Workload("slow-16", "3DBall", 16, f"{_SMALL} --step-delay 0.01", 9.0),
    Workload("crowded", "PushBlock", 2, f"{_BLOCKS} 128", 8.0, updates=60),
    Workload(
        "large", "Crawler", 4, "--scene load --agents 10 --observations 243 --continuous 39", 3.0
    ),
    Workload(
        "camera",
        "GridWorld",
        2,
        "--scene load --agents 8 --observations 0 --camera 84x84 --branches 5",
        3.2,
        updates=40,
    ),
    Workload("sac", "3DBall-SAC", 4, _SMALL, 5.0, updates=30),
    Workload("poca", "3DBall-POCA", 4, f"{_SMALL} --group-size 3", 4.0),
    Workload("poca-wide", "PushBlockCollab", 2, f"{_BLOCKS} 48 --group-size 3", 1.0),
)


def config_of(workload: Workload, updates: int) -> dict[str, Any]:
    """SAC has no buffer to fill, so for it an update is 100 gradient steps."""
    behavior = read_config(Path(__file__).with_name("workloads.yaml"))[workload.config]
    hyper = behavior["hyperparameters"]
    each = 100 * hyper["steps_per_update"] if "steps_per_update" in hyper else hyper["buffer_size"]
    behavior = behavior | ({"threaded": True} if workload.is_threaded else {})
    return {"default_settings": behavior | {"max_steps": updates * each + each // 2}}


@dataclass
class Figures:
    """What was measured in one run."""

    steps_per_s: float
    agent_steps: float
    first_step_s: float
    first_action_s: float
    peak_mb: float
    worker_mb: float
    stolen: float
    waiting: float
    gradient_steps: float = 0
    simulators_us: float = 0
    acting_us: float = 0
    learning_us: float = 0

    @property
    def gradient_steps_per_step(self) -> float:
        return self.gradient_steps / self.agent_steps


def stepping_rate(progress: Sequence[Record]) -> float:
    """From the `progress` records of simulators that have all exited in good order."""
    by_simulator: dict[str, list[Record]] = {}
    for record in progress:
        by_simulator.setdefault(record["source"], []).append(record)
    # The last record is written on exit, after the trainer has saved and exported.
    # The first is written before the trainer has loaded its networks.
    timed = [records[1:-1] for records in by_simulator.values() if len(records) > 3]
    start = max((records[0]["time"] for records in timed), default=0) - _BETWEEN_COUNTS_S
    timed = [[record for record in records if record["time"] >= start] for records in timed]
    spans = [(records[0], records[-1]) for records in timed if len(records) > 1]
    if not spans:
        raise ValueError("the run was too short to time; raise --updates")
    steps = sum(last["agent_steps"] - first["agent_steps"] for first, last in spans)
    seconds = max(last["time"] for _, last in spans) - min(first["time"] for first, _ in spans)
    return float(steps / seconds)


def measure(
    trainer: Trainer, workload: Workload, config: dict[str, Any], seed: int
) -> tuple[Figures, bytes]:
    """The figures, and the checkpoint that holds the one still missing."""
    simulators, stub_flags = workload.simulators, workload.stub_flags.split()
    with training(trainer, config, simulators=simulators, seed=seed, stub_flags=stub_flags) as run:
        samples = []
        psutil.cpu_times_percent()  # The next call counts from here.
        while not run.watch(run.has_ended, _SAMPLE_EVERY_S):
            samples.append(_pss_by_pid(run))
        starts = run.reports("start")
        if run.process.returncode != 0 or len(starts) != simulators:
            raise run.error(f"{trainer.name} did not train undisturbed")
        progress = run.reports("progress")
        workers = [start["ppid"] for start in starts]
        figures = Figures(
            steps_per_s=stepping_rate(progress),
            agent_steps=run.agent_steps(),
            first_step_s=progress[0]["time"] - run.started,
            first_action_s=next(r for r in progress if r["exchanges"] > 1)["time"] - run.started,
            peak_mb=max(sum(sample.values()) for sample in samples) / _MB,
            worker_mb=median(s[pid] for s in samples for pid in workers if pid in s) / _MB,
            waiting=_share_of_waiting(progress),
            stolen=getattr(psutil.cpu_times_percent(), "steal", 0) / 100,
        )
        if trainer.name == SIMHERD.name:
            _add_profile(figures, run)
        (checkpoint,) = run.results.glob("*/checkpoint.pt")
        note(f"{workload.name}, {trainer.name}: {figures.steps_per_s:,.0f} agent steps/s")
        return figures, checkpoint.read_bytes()


def _add_profile(figures: Figures, run: Run) -> None:
    us = {name: 1e6 * total / figures.agent_steps for name, total in run.seconds_by_timer().items()}
    figures.simulators_us, figures.acting_us = us["simulators"], us["acting"]
    figures.learning_us = us.get("learning", 0) + us.get("advantages", 0)


def _share_of_waiting(progress: Sequence[Record]) -> float:
    """Of the first simulator's time. It includes the time that its own gRPC client takes."""
    own = [record for record in progress if record["source"] == progress[0]["source"]]
    first, last = own[1], own[-2]
    return float((last["waited_s"] - first["waited_s"]) / (last["time"] - first["time"]))


def _pss_by_pid(run: Run) -> dict[int, int]:
    sizes = {}
    for process in run.tree():
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It is exiting.
            sizes[process.pid] = process.memory_full_info().pss
    return sizes


def gradient_steps_in(checkpoint: bytes) -> int:
    import torch  # Only after all runs: pages shared with us would lower simherd's PSS.

    content = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
    if "optimizers" in content:
        return int(content["optimizers"]["main"]["steps"])
    adam = content.get("Optimizer:value_optimizer") or content["Optimizer:adam"]
    states = adam["state"].values()
    return max((int(state["step"]) for state in states), default=0)


def compare(
    workload: Workload, behavior: dict[str, Any], ours: Figures, theirs: Figures
) -> list[Bar]:
    hyper = behavior["hyperparameters"]
    per_update = 100
    if "num_epoch" in hyper:
        per_update = hyper["num_epoch"] * (hyper["buffer_size"] // hyper["batch_size"])
    updates = min(ours.gradient_steps, theirs.gradient_steps) / per_update
    speedup = ours.steps_per_s / theirs.steps_per_s
    work = ours.gradient_steps_per_step / (theirs.gradient_steps_per_step or float("nan"))
    start = ours.first_step_s / theirs.first_step_s
    action = ours.first_action_s / theirs.first_action_s
    what = f"{workload.name}: time to the first {{}}, simherd / peer"
    starts = {
        1: [Bar(what.format("step"), f"{start:.2f}x", "under 0.5x", start < 0.5)],
        16: [Bar(what.format("action"), f"{action:.2f}x", "under 1x", action < 1)],
    }
    return [
        *starts.get(workload.simulators, ()),
        Bar(
            f"{workload.name}: PSS of a worker",
            f"{ours.worker_mb:.0f} MB",
            f"at most {MOST_WORKER_MB} MB",
            ours.worker_mb <= MOST_WORKER_MB,
        ),
        Bar(
            f"{workload.name}: agent steps/s, simherd / peer",
            f"{speedup:.2f}x",
            f"at least {workload.least_speedup:g}x",
            speedup >= workload.least_speedup,
        ),
        Bar(
            f"{workload.name}: gradient steps per agent step, simherd / peer",
            f"{work:.3f}x",
            f"within {GRADIENT_STEP_TOLERANCE:.0%} of 1",
            abs(work - 1) <= GRADIENT_STEP_TOLERANCE,
        ),
        Bar(
            f"{workload.name}: buffers learned from, the fewer of the two",
            f"{updates:.1f}",
            f"at least {FEWEST_UPDATES}",
            updates >= FEWEST_UPDATES,
        ),
        Bar(
            f"{workload.name}: peak memory, simherd / peer",
            f"{ours.peak_mb / theirs.peak_mb:.2f}x",
            "at most 1x",
            ours.peak_mb <= theirs.peak_mb,
        ),
    ]


def rates_in_turns(
    trainers: Sequence[Trainer], workload: Workload, config: dict[str, Any], seed: int
) -> list[float]:
    """The agent steps per second of each trainer, counted over its own turns."""
    simulators, stub_flags = workload.simulators, workload.stub_flags.split()
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(
                training(trainer, config, simulators=simulators, seed=seed, stub_flags=stub_flags)
            )
            for trainer in trainers
        ]
        rates = []
        for trainer, run, turns in zip(trainers, runs, take_turns(runs), strict=True):
            if run.process.returncode != 0 or len(run.reports("start")) != simulators:
                raise run.error(f"{trainer.name} did not train undisturbed")
            rates.append(stepping_rate(on_own_clock(run.reports("progress"), turns)))
            note(f"{workload.name}, {trainer.name}: {rates[-1]:,.0f} agent steps/s")
        return rates


def compare_in_turns(
    simherd: Trainer,
    others: Mapping[Trainer, float],
    configs: Mapping[Workload, dict[str, Any]],
    seeds: range,
    json_file: Path | None,
) -> int:
    """`others` has the least share of each one's speed that this simherd must reach."""
    rates, bars = {}, []
    for workload, config in configs.items():
        rounds = [rates_in_turns((simherd, *others), workload, config, seed) for seed in seeds]
        rates[workload.name] = rounds
        for place, (other, least) in enumerate(others.items(), 1):
            share = median(each[0] / each[place] for each in rounds)
            what = f"{workload.name}: agent steps/s, simherd / {other.name}"
            bars.append(Bar(what, f"{share:.3f}x", f"at least {least:g}x", share >= least))
    return conclude(bars, {"steps_per_s": rates}, json_file)


def _medians(repeats: Sequence[Figures]) -> Figures:
    return Figures(*(median(getattr(run, f.name) for run in repeats) for f in fields(Figures)))


def _print_figures(figures: dict[tuple[str, str], Figures]) -> None:
    header = ["Workload", "Trainer", "Agent steps/s", "Gradient steps per 1,000 agent steps"]
    header += ["Peak PSS, all (MB)", "PSS of a worker (MB)", "First step (s)", "First action (s)"]
    header += ["Stolen"]
    rows = [
        [
            *names,
            f"{each.steps_per_s:,.0f}",
            f"{1000 * each.gradient_steps_per_step:.1f}",
            f"{each.peak_mb:,.0f}",
            f"{each.worker_mb:.0f}",
            f"{each.first_step_s:.1f}",
            f"{each.first_action_s:.1f}",
            f"{each.stolen:.0%}",
        ]
        for names, each in figures.items()
    ]
    print_table(header, rows)


def _print_profiles(figures: dict[tuple[str, str], Figures]) -> None:
    rows = []
    for (workload, trainer), each in figures.items():
        if trainer == SIMHERD.name:
            times = (1e6 / each.steps_per_s, each.simulators_us, each.acting_us, each.learning_us)
            rows.append([workload, *(f"{us:.0f}" for us in times)])
    print_table(["Workload", "An agent step (µs)", "Simulators", "Acting", "Learning"], rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("throughput", __doc__)
    names = [workload.name for workload in WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--updates", type=positive_int, help="default: each workload's own")
    parser.add_argument("--repeats", type=positive_int, default=1)
    parser.add_argument("--against", type=Path, metavar="PROGRAM", help="another `simherd`")
    parser.add_argument("--without-recording", action="store_true", help="measure its cost")
    parser.add_argument("--torch-device", default="cpu", help="for both trainers")
    parser.add_argument("--alone", action="store_true", help="run simherd without the peer")
    options = parser.parse_args(argv)
    # pip has compiled the peer. A clone under PYTHONDONTWRITEBYTECODE would compile at each start.
    compileall.compile_dir(Path(package.__file__).parent, quiet=2)
    workloads = [workload for workload in WORKLOADS if workload.name in options.workloads]
    configs = {each: config_of(each, options.updates or each.updates) for each in workloads}
    seeds = range(1, options.repeats + 1)
    simherd, others = SIMHERD._replace(device=options.torch_device), {}
    if options.against:
        if not options.against.is_file():
            parser.error(f"--against: there is no {options.against}")
        other = simherd._replace(name="other simherd", program=options.against.absolute())
        others[other] = LEAST_SHARE_OF_EARLIER_SPEED
    if options.without_recording:
        other = simherd._replace(name="no recording", arguments=("learn", "--record-limit=0"))
        others[other] = LEAST_SHARE_WHILE_RECORDING
    if others:
        return compare_in_turns(simherd, others, configs, seeds, options.json)

    both = [simherd]
    if not options.alone:
        both.append(required_peer(parser, options.peer)._replace(device=options.torch_device))
    runs: dict[tuple[str, str], list[Figures]] = {}
    checkpoints = []
    for workload, config in configs.items():
        for seed in seeds:
            trainers = both[::-1] if seed % 2 else both
            for trainer in [simherd] if workload.is_threaded else trainers:
                figures, checkpoint = measure(trainer, workload, config, seed)
                runs.setdefault((workload.name, trainer.name), []).append(figures)
                checkpoints.append((figures, checkpoint))
    for figures, checkpoint in checkpoints:
        figures.gradient_steps = gradient_steps_in(checkpoint)

    medians = {key: _medians(repeats) for key, repeats in runs.items()}
    _print_figures(medians)
    _print_profiles(medians)
    bars = []
    for workload, config in configs.items():
        ours = medians[workload.name, SIMHERD.name]
        if workload.is_threaded:
            what, share = f"{workload.name}: the time that the simulator waits", ours.waiting
            bars.append(
                Bar(what, f"{share:.1%}", f"at most {MOST_WAITING:.0%}", share <= MOST_WAITING)
            )
        elif theirs := medians.get((workload.name, PEER_NAME)):
            bars += compare(workload, config["default_settings"], ours, theirs)
    every_run = [
        {"workload": workload, "trainer": trainer, **asdict(figures)}
        for (workload, trainer), repeats in runs.items()
        for figures in repeats
    ]
    return conclude(bars, {"runs": every_run}, options.json)


if __name__ == "__main__":
    sys.exit(main())
