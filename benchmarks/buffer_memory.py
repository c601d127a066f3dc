"""How much memory PPO and POCA need for a buffer of camera frames.

Each case is a whole `simherd learn` of two updates, on one simulator with 12 agents and a PNG
camera. Its growth is the trainer's peak resident memory, less that of the same run with a buffer
of 64 steps, which has the same code and networks loaded. So the growth includes the minibatches
and the trajectories that are still open. It is compared with buffer_size times a frame's bytes.
"""

import contextlib
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from benchmarks.trainers import SIMHERD, Trainer, training
from unity_stub.record import record_demo

MOST_GROWTH = 1.3
_UPDATES, _SMALL_BUFFER, _SMALL_BATCH = 2, 64, 16
_DEMO = "recording.demo"
_MB = 1e6


class Case(NamedTuple):
    """One config whose peak memory is measured."""

    name: str
    settings: dict[str, Any]
    stub_flags: str = ""


def _with_signal(name: str, **settings: str) -> dict[str, Any]:
    return {"reward_signals": {"extrinsic": {}, name: settings}}


def _cases(demo: str) -> list[Case]:
    memory = {"sequence_length": 16, "memory_size": 64}
    return [
        Case("ppo", {}),
        Case("horizon-5", {"time_horizon": 5}),
        Case("horizon-1000", {"time_horizon": 1000}),
        Case("episodes-of-5", {}, "--episode-length 5"),
        Case("curiosity", _with_signal("curiosity") | {"time_horizon": 5}),
        Case("rnd", _with_signal("rnd")),
        Case("gail", _with_signal("gail", demo_path=demo)),
        Case("cloning", {"behavioral_cloning": {"demo_path": demo}}),
        Case("lstm", {"network_settings": {"memory": memory}}, "--episode-length 20"),
        Case("poca", {"trainer_type": "poca"}, "--group-size 3"),
    ]


def _peak_so_far(pid: int) -> int:
    """The kernel keeps it, so no spike is missed. It is 0 once the process has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def peak_bytes(trainer: Trainer, settings: dict[str, Any], stub_flags: Sequence[str]) -> int:
    config, peak = {"default_settings": settings}, 0
    with training(trainer, config, simulators=1, stub_flags=stub_flags) as run:
        (process,) = run.require(run.process.children, "the guardian has started the trainer")
        while not run.watch(run.has_ended, 0.1):
            peak = max(peak, _peak_so_far(process.pid))
        if run.process.returncode != 0:
            raise run.error("the run failed")
    return peak


def growth_bytes(
    trainer: Trainer, case: Case, scene: Sequence[str], buffer_size: int, batch_size: int
) -> int:
    def settings(buffer: int, batch: int) -> dict[str, Any]:
        hyper = {"buffer_size": buffer, "batch_size": batch, "num_epoch": 1}
        steps = _UPDATES * buffer + max(buffer // 8, 4 * _SMALL_BUFFER)
        return case.settings | {"hyperparameters": hyper, "max_steps": steps}

    flags = ["--scene", "load", *scene, *case.stub_flags.split()]
    small = peak_bytes(trainer, settings(_SMALL_BUFFER, _SMALL_BATCH) | {"time_horizon": 4}, flags)
    return peak_bytes(trainer, settings(buffer_size, batch_size), flags) - small


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("buffer_memory", __doc__, has_peer=False)
    names = [case.name for case in _cases(_DEMO)]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--side", type=positive_int, default=84, help="of the camera, in pixels")
    parser.add_argument("--buffer-size", type=positive_int, default=10_240)
    parser.add_argument("--batch-size", type=positive_int, default=1024)
    parser.add_argument(
        "--program", type=Path, default=SIMHERD.program, help="another installation's `simherd`"
    )
    options = parser.parse_args(argv)
    trainer = SIMHERD._replace(program=options.program)
    scene = ["--observations", "0", "--camera", f"{options.side}x{options.side}", "--branches", "5"]
    frames = options.buffer_size * 3 * options.side**2

    growth = {}
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        demo = Path(folder, _DEMO)
        record_demo("load", demo, episodes=2, flags=scene)
        for case in _cases(str(demo)):
            if case.name in options.only:
                growth[case.name] = size = growth_bytes(
                    trainer, case, scene, options.buffer_size, options.batch_size
                )
                note(f"{case.name}: {size / frames:.2f}x")
    print_table(
        ["Case", "Growth, MB", f"Times the frames ({frames / _MB:.0f} MB)"],
        [[name, f"{size / _MB:.0f}", f"{size / frames:.2f}"] for name, size in growth.items()],
    )
    worst = max(growth.values()) / frames
    bar = Bar("Largest growth", f"{worst:.2f}x", f"at most {MOST_GROWTH}x", worst <= MOST_GROWTH)
    return conclude([bar], {"frame_bytes": frames, "growth_bytes": growth}, options.json)


if __name__ == "__main__":
    sys.exit(main())
