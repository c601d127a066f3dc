"""Agent steps per second of whole training, and the memory that it takes.

Both trainers run in turn on the same stub and YAML, with max_steps set to `--updates` buffers and
a half. The simulators count the steps. The clock runs from the first step of any of them to their
last count, which they write four times a second: updates are included, start-up and the final
export are not. Gradient steps come from Adam's state in each trainer's checkpoint. Memory is the
PSS of the whole process tree, simulators included, sampled once a second. With `--repeats`, each
figure is a median. Use an idle machine: other processes take cores, and share pages.
"""

import contextlib
import io
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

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
from benchmarks.trainers import CONFIGS, SIMHERD, Run, Trainer, read_config, training

FEWEST_UPDATES = 10
GRADIENT_STEP_TOLERANCE = 0.05
_SAMPLE_EVERY_S = 1.0
_MB = 1e6


class Workload(NamedTuple):
    name: str
    config: Path
    simulators: int
    stub_flags: tuple[str, ...]
    least_speedup: float


WORKLOADS = (
    Workload("balance-4", CONFIGS / "ppo" / "balance.yaml", 4, ("--scene", "balance"), 4.0),
)


@dataclass
class Figures:
    steps_per_s: float
    agent_steps: float
    first_step_s: float
    peak_mb: float
    worker_mb: float
    gradient_steps: float = 0

    @property
    def gradient_steps_per_step(self) -> float:
        return self.gradient_steps / self.agent_steps


def stepping_rate(progress: Sequence[Record]) -> float:
    """From the `progress` records of simulators that have all exited in good order."""
    by_simulator: dict[str, list[Record]] = {}
    for record in progress:
        by_simulator.setdefault(record["source"], []).append(record)
    # The last record is written on exit, after the trainer has saved and exported.
    spans = [(records[0], records[-2]) for records in by_simulator.values() if len(records) > 2]
    if not spans:
        raise ValueError("the run was too short to time; raise --updates")
    steps = sum(last["agent_steps"] - first["agent_steps"] for first, last in spans)
    seconds = max(last["time"] for _, last in spans) - progress[0]["time"]
    return float(steps / seconds)


def measure(
    trainer: Trainer, workload: Workload, config: dict[str, Any], seed: int
) -> tuple[Figures, bytes]:
    """The figures, and the checkpoint that holds the one still missing."""
    simulators, stub_flags = workload.simulators, workload.stub_flags
    with training(trainer, config, simulators=simulators, seed=seed, stub_flags=stub_flags) as run:
        samples = []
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
            peak_mb=max(sum(sample.values()) for sample in samples) / _MB,
            worker_mb=median(s[pid] for s in samples for pid in workers if pid in s) / _MB,
        )
        (checkpoint,) = run.results.glob("*/checkpoint.pt")
        note(f"{workload.name}, {trainer.name}: {figures.steps_per_s:,.0f} agent steps/s")
        return figures, checkpoint.read_bytes()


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
    per_update = hyper["num_epoch"] * (hyper["buffer_size"] // hyper["batch_size"])
    updates = min(ours.gradient_steps, theirs.gradient_steps) / per_update
    speedup = ours.steps_per_s / theirs.steps_per_s
    work = ours.gradient_steps_per_step / (theirs.gradient_steps_per_step or float("nan"))
    return [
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


def _medians(repeats: Sequence[Figures]) -> Figures:
    return Figures(*(median(getattr(run, f.name) for run in repeats) for f in fields(Figures)))


def _print_figures(figures: dict[tuple[str, str], Figures]) -> None:
    header = ["Workload", "Trainer", "Agent steps/s", "Gradient steps per 1,000 agent steps"]
    header += ["Peak PSS, all (MB)", "PSS of a worker (MB)", "First step (s)"]
    rows = [
        [
            *names,
            f"{each.steps_per_s:,.0f}",
            f"{1000 * each.gradient_steps_per_step:.1f}",
            f"{each.peak_mb:,.0f}",
            f"{each.worker_mb:.0f}",
            f"{each.first_step_s:.1f}",
        ]
        for names, each in figures.items()
    ]
    print_table(header, rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("throughput", __doc__)
    names = [workload.name for workload in WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--config", type=Path, help="in place of the workloads' own YAML")
    # Steps left in the last buffer are never learned from. Of 20 buffers, that is under 5%.
    parser.add_argument("--updates", type=positive_int, default=20, help="default: 20")
    parser.add_argument("--repeats", type=positive_int, default=1)
    options = parser.parse_args(argv)
    peer = required_peer(parser, options.peer)

    workloads = [workload for workload in WORKLOADS if workload.name in options.workloads]
    behaviors = {}
    runs: dict[tuple[str, str], list[Figures]] = {}
    checkpoints = []
    for workload in workloads:
        config = read_config(options.config or workload.config)
        (behavior,) = config["behaviors"].values()
        buffer_size = behavior["hyperparameters"]["buffer_size"]
        behavior["max_steps"] = options.updates * buffer_size + buffer_size // 2
        behaviors[workload.name] = behavior
        for seed in range(1, options.repeats + 1):
            for trainer in (peer, SIMHERD):
                figures, checkpoint = measure(trainer, workload, config, seed)
                runs.setdefault((workload.name, trainer.name), []).append(figures)
                checkpoints.append((figures, checkpoint))
    for figures, checkpoint in checkpoints:
        figures.gradient_steps = gradient_steps_in(checkpoint)

    medians = {key: _medians(repeats) for key, repeats in runs.items()}
    _print_figures(medians)
    bars = []
    for workload in workloads:
        ours, theirs = (medians[workload.name, trainer.name] for trainer in (SIMHERD, peer))
        bars += compare(workload, behaviors[workload.name], ours, theirs)
    every_run = [
        {"workload": workload, "trainer": trainer, **asdict(figures)}
        for (workload, trainer), repeats in runs.items()
        for figures in repeats
    ]
    return conclude(bars, {"runs": every_run}, options.json)


if __name__ == "__main__":
    sys.exit(main())
