"""Whether failures that depend on the scene's state come again at the same step in a replay.

Each case trains with `learn` on three simulators, which fail when a ball gets too fast or reaches
a corner, or when a player of the duel gets too far. `simherd replay` then plays the failures.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.command import Bar, conclude, new_parser, note, positive_int, print_table
from benchmarks.trainers import ENDLESS, SIMHERD, STUB, training
from tests.commands import failing_envs

_FAST_BALL = "4>2.8"
_LESSONS = {
    "gravity": {
        "curriculum": [
            {
                "name": "Light",
                "value": {
                    "sampler_type": "uniform",
                    "sampler_parameters": {"min_value": 2, "max_value": 3},
                },
                "completion_criteria": {
                    "behavior": "3DBall",
                    "threshold": -5,
                    "min_lesson_length": 20,
                    "require_reset": True,
                },
            },
            {"name": "Heavy", "value": 12},
        ]
    }
}


class Case(NamedTuple):
    """One way to fail: a fault of the stub, or a class of `failing_envs`."""

    name: str
    fault: str
    scene: str | None = "balance"
    flags: tuple[str, ...] = ()

    def config(self) -> dict[str, Any]:
        behavior: dict[str, Any] = {
            "trainer_type": "ppo",
            "max_steps": ENDLESS,
            "hyperparameters": {"batch_size": 128, "buffer_size": 1024, "learning_rate": 1e-5},
        }
        if self.scene == "duel":
            behavior["self_play"] = {"save_steps": 200, "team_change": 400, "swap_steps": 100}
        lessons = {"environment_parameters": _LESSONS} if "lessons" in self.name else {}
        return {"default_settings": behavior} | lessons


CASES = (
    Case("stub: crash", f"signal:SIGSEGV@{_FAST_BALL}"),
    Case("stub: hang", f"hang@{_FAST_BALL}"),
    Case("stub: NaN", f"nan-obs@{_FAST_BALL}"),
    Case("stub: crash, with lessons", f"signal:SIGABRT@{_FAST_BALL}"),
    Case("stub: crash, in self-play", "signal:SIGSEGV@6>0.9", "duel"),
    Case("Python: exception", "Raises", None),
    Case("Python: exception, sharing a worker", "Raises", None, ("--envs-per-worker=3",)),
    Case("Python: crash", "Segfaults", None),
    Case("Python: hang", "Hangs", None),
    Case("Python: NaN", "PaysNan", None),
)


def replay_failures(case: Case, count: int) -> list[dict[str, Any]]:
    """Returns what `replay --json` says of the latest failures."""
    limits = ["--restarts-rate-limit-n=-1", "--max-lifetime-restarts=-1"]
    with training(
        SIMHERD._replace(prefix_in=lambda _: ["env", f"PYTHONPATH={Path(__file__).parents[1]}"]),
        case.config(),
        simulators=3,
        env=STUB if case.scene else f"py:{failing_envs.__name__}:{case.fault}",
        flags=[*limits, "--timeout-wait=2", "--start-timeout=60", *case.flags],
        stub_flags=["--scene", case.scene, "--fault", case.fault] if case.scene else [],
    ) as run:
        run.require(lambda: len(run.events("ENV_EXITED")) >= count, "enough have failed")
        run.interrupt()
        paths = [each["cause"]["recording"] for each in run.events("ENV_EXITED")][-count:]
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(_replay, paths))


def _replay(path: str) -> dict[str, Any]:
    command = ["env", f"PYTHONPATH={Path(__file__).parents[1]}", SIMHERD.program, "replay"]
    printed = subprocess.run([*command, path, "--json"], capture_output=True, text=True)
    if printed.returncode:
        raise RuntimeError(printed.stderr)
    result: dict[str, Any] = json.loads(printed.stdout)
    return result


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("replays", __doc__, has_peer=False)
    parser.add_argument("--failures", type=positive_int, default=10, help="of each case, up to 10")
    options = parser.parse_args(argv)
    rows, results, exact = [], {}, 0
    for case in CASES:
        own = results[case.name] = replay_failures(case, options.failures)
        same = sum(
            each["reproduced"] and each["failed_at"] == each["step"] and not each["diverged_at"]
            for each in own
        )
        exact += same
        steps = [each["step"] for each in own]
        codes = ", ".join(sorted({each["recorded_cause"]["code"] for each in own}))
        rows.append([case.name, codes, f"{min(steps)} to {max(steps)}", f"{same} of {len(own)}"])
        note(str(rows[-1]))
    print_table(["Case", "Cause", "Steps", "Same cause, step and answers"], rows)
    total = len(CASES) * options.failures
    bar = Bar("Failures that replay exactly", str(exact), f"all {total}", exact == total)
    return conclude([bar], {"replays": results}, options.json)


if __name__ == "__main__":
    sys.exit(main())
