"""Agent steps that each trainer needs to solve a scene, as medians over seeds.

Both train one simulator from the same YAML, so the result does not depend on timing. The simulator
reports each episode as it ends. A run is stopped once the mean reward of the last 100 has reached
the threshold of `unity_stub.baselines`; one that reaches max_steps first counts as infinite.

Agents play at the same time, so the window lags the policy: where good episodes are long, it holds
the failures of an earlier policy while the successes are still running. The lag is counted in
agent steps, and is the same for both trainers. It pulls the ratio somewhat towards 1.
"""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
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
from benchmarks.solving import solved_rewards, steps_when_solved
from benchmarks.trainers import CONFIGS, PEER_NAME, SIMHERD, Trainer, read_config, training

MOST_STEPS_RATIO = 1.3
_CHECK_EVERY_S = 1.0


def measure(
    trainer: Trainer,
    scene: str,
    config: dict[str, Any],
    thresholds: Mapping[str, float],
    seed: int,
    simulators: int = 1,
    flags: Sequence[str] = (),
) -> int | None:
    stub_flags = ["--scene", scene, "--report-episodes"]
    with training(
        trainer, config, simulators=simulators, seed=seed, flags=flags, stub_flags=stub_flags
    ) as run:
        steps, has_ended = None, False
        while steps is None and not has_ended:
            has_ended = run.watch(run.has_ended, _CHECK_EVERY_S)
            steps = steps_when_solved(run.reports("episode"), thresholds)
        if steps is None and run.process.returncode != 0:
            raise run.error(f"{trainer.name} failed with seed {seed}")
    note(f"{trainer.name}, seed {seed}: {_shown(steps)}")
    return steps


def median_steps(steps: Sequence[int | None]) -> float:
    return median(math.inf if count is None else count for count in steps)


def compare(ours: Sequence[int | None], theirs: Sequence[int | None]) -> Bar:
    our_median, their_median = median_steps(ours), median_steps(theirs)
    # Against a peer that never solved it, any number of steps would pass.
    ratio = our_median / their_median if math.isfinite(their_median) else math.nan
    return Bar(
        f"Median steps, simherd / {PEER_NAME}",
        f"{ratio:.2f}x",
        f"at most {MOST_STEPS_RATIO}x",
        ratio <= MOST_STEPS_RATIO,
    )


def _shown(steps: float | None) -> str:
    return "not solved" if steps is None or math.isinf(steps) else f"{steps:,.0f}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("steps_to_solve", __doc__)
    parser.add_argument("--scene", default="balance")
    parser.add_argument("--config", type=Path, help="default: config/ppo/SCENE.yaml")
    parser.add_argument("--max-steps", type=positive_int, help="default: the config's")
    parser.add_argument("--seeds", type=positive_int, default=5, help="seeds 1 to this (5)")
    parser.add_argument("--only", choices=["peer", "simherd"], help="run one trainer")
    parser.add_argument("--reuse", type=Path, metavar="FILE", help="the other's earlier --json")
    options = parser.parse_args(argv)

    config = read_config(
        options.config or CONFIGS / "ppo" / f"{options.scene}.yaml", options.max_steps
    )
    seeds = list(range(1, options.seeds + 1))
    thresholds = solved_rewards(options.scene)
    setup = {"scene": options.scene, "config": config, "seeds": seeds, "thresholds": thresholds}
    steps: dict[str, list[int | None]] = {}
    if options.reuse:
        if not options.only:
            parser.error("--reuse needs --only, to say which trainer runs again")
        earlier = json.loads(options.reuse.read_text())
        if changed := [key for key in setup if earlier["setup"][key] != setup[key]]:
            parser.error(f"{options.reuse} was measured with other {', '.join(changed)}")
        steps = earlier["steps"]

    trainers = [] if options.only == "simherd" else [required_peer(parser, options.peer)]
    trainers += [] if options.only == "peer" else [SIMHERD]
    for trainer in trainers:
        steps[trainer.name] = [
            measure(trainer, options.scene, config, thresholds, seed) for seed in seeds
        ]
    print_table(
        [f"Steps to solve `{options.scene}`", *(f"Seed {seed}" for seed in seeds), "Median"],
        [[name, *map(_shown, [*each, median_steps(each)])] for name, each in steps.items()],
    )
    bars = [compare(steps[SIMHERD.name], steps[PEER_NAME])] if len(steps) == 2 else []
    return conclude(bars, {"setup": setup, "steps": steps}, options.json)


if __name__ == "__main__":
    sys.exit(main())
