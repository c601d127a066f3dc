"""Agent steps and wall time to solve each scene that needs one capability, for both trainers.

Each row is one run with one simulator and seed 1, from a YAML in config/, up to its max_steps or 10
minutes. Time counts from the command, so start-up is included. simherd then runs once more with the
capability switched off, to max_steps, and must not solve the scene.

Self-play cannot be judged by its own games. There the first exported model counts that, over 400
games against the scene's scripted opponent, gets 90% of the way from random play to the expert;
steps are the learning team's. Our last model must also beat our first.
"""

import copy
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks import duels
from benchmarks.command import Bar, conclude, new_parser, note, print_table, required_peer
from benchmarks.solving import WINDOW, Solved, solved_rewards, when_solved
from benchmarks.trainers import CONFIGS, PEER_NAME, SIMHERD, Run, Trainer, read_config, training
from unity_stub.record import record_demo

Config = dict[str, Any]

LONGEST_RUN_S = 600
MOST_STEPS_RATIO = 2.0
_CHECK_EVERY_S = 1.0


def _own(config: Config) -> Config:
    return next(iter(config["behaviors"].values()))


def _blind(config: Config) -> None:
    config["environment_parameters"] = {"blind": 1}


def _no_memory(config: Config) -> None:
    del _own(config)["network_settings"]["memory"]


def _plain_ppo(config: Config) -> None:
    _own(config).update(trainer_type="ppo", reward_signals={"extrinsic": {"gamma": 0.95}})
    _own(config).pop("behavioral_cloning", None)


class Row(NamedTuple):
    """One capability, its config, and how to switch it off in that config."""

    capability: str
    config: str
    switch_off: Callable[[Config], object] | None = None

    @property
    def scene(self) -> str:
        return Path(self.config).name.partition("-")[0]


ROWS = (
    Row("Memory", "ppo/recall", _no_memory),
    Row("Attention", "ppo/crowd", _blind),
    Row("Camera", "ppo/picture", _blind),
    Row("Goal", "ppo/errand", _blind),
    Row("Lessons", "ppo/vault", lambda config: config.pop("environment_parameters")),
    Row("SAC, continuous", "sac/balance"),
    Row("SAC, hybrid and discrete", "sac/harbor"),
    Row("SAC with memory", "sac/recall", _no_memory),
    Row("POCA", "poca/rescue", lambda config: _own(config).update(trainer_type="ppo")),
    Row("Self-play", "ppo/duel"),
    Row("Curiosity", "ppo/maze-curiosity", _plain_ppo),
    Row("RND", "ppo/maze-rnd", _plain_ppo),
    Row("GAIL", "ppo/maze-gail", _plain_ppo),
    Row("Cloning", "ppo/maze-cloning", _plain_ppo),
)


class Outcome(NamedTuple):
    """Whether and when one run solved its scene."""

    is_solved: bool
    steps: int
    seconds: float
    reward: float
    """The mean of the last episodes. In self-play, the last model's against the first."""

    def __str__(self) -> str:
        figures = f"{self.steps:,} in {self.seconds:.0f} s"
        return figures if self.is_solved else f"not solved ({figures})"


def measure(trainer: Trainer, scene: str, config: Config) -> Outcome:
    thresholds, judged = solved_rewards(scene), set[Path]()
    with training(
        trainer, config, simulators=1, stub_flags=["--scene", scene, "--report-episodes"]
    ) as run:
        solved, is_over = None, False
        while not (solved or is_over):
            has_ended = run.watch(run.has_ended, _CHECK_EVERY_S)
            is_over = has_ended or time.time() - run.started > LONGEST_RUN_S
            if scene == "duel":
                solved = _first_good_model(run, judged, thresholds["Duel"])
            else:
                solved = when_solved(run.reports("episode"), thresholds)
        if not solved and run.process.returncode:
            raise run.error(f"{trainer.name} failed on {scene}")
        reward = fmean(episode["reward"] for episode in run.reports("episode")[-WINDOW:])
        if scene == "duel":
            reward = duels.mean_result(max(judged, key=_step_of), min(judged, key=_step_of))
        steps, when = solved or Solved(run.agent_steps(), time.time())
        return Outcome(solved is not None, steps, when - run.started, reward)


def _first_good_model(run: Run, judged: set[Path], threshold: float) -> Solved | None:
    for model in sorted(set(run.results.glob("*/*.onnx")) - judged, key=_step_of):
        written = model.stat().st_mtime
        if time.time() - written > 0.5 or run.has_ended():  # The peer writes in place.
            judged.add(model)
            if duels.mean_result(model, None) >= threshold:
                return Solved(_step_of(model), written)
    return None


def _step_of(model: Path) -> int:
    return int(model.stem.rpartition("-")[2])


def bars_of(row: Row, outcomes: dict[str, Outcome]) -> list[Bar]:
    ours, theirs, off = (outcomes.get(key) for key in (SIMHERD.name, PEER_NAME, "off"))
    if not ours:
        return []
    bars = [Bar(row.capability, str(ours), "solved", ours.is_solved)]
    if off:
        bars.append(
            Bar(f"{row.capability}, off", f"{off.reward:.2f}", "not solved", not off.is_solved)
        )
    if row.scene == "duel":
        bars.append(
            Bar("Last model against the first", f"{ours.reward:+.2f}", "above 0", ours.reward > 0)
        )
    if theirs and theirs.is_solved:
        ratio = ours.steps / theirs.steps if ours.is_solved else math.inf
        bar = f"at most {MOST_STEPS_RATIO:g}x"
        bars.append(
            Bar(f"{row.capability}, steps", f"{ratio:.2f}x", bar, ratio <= MOST_STEPS_RATIO)
        )
    return bars


def _config_of(row: Row, folder: Path) -> Config:
    text = json.dumps(read_config(CONFIGS / f"{row.config}.yaml"))
    if "maze.demo" in text:
        text = text.replace(
            '"maze.demo"', json.dumps(str(record_demo("maze", folder / "maze.demo")))
        )
    config: Config = json.loads(text)
    return config


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("capabilities", __doc__)
    names = [row.config for row in ROWS]
    parser.add_argument("--configs", nargs="+", choices=names, default=names, metavar="CONFIG")
    parser.add_argument("--only", choices=["peer", "simherd"], help="run one trainer")
    parser.add_argument("--torch-device", default="cpu", help="for both trainers")
    options = parser.parse_args(argv)
    trainers = [] if options.only == "peer" else [SIMHERD]
    trainers += [] if options.only == "simherd" else [required_peer(parser, options.peer)]
    trainers = [each._replace(device=options.torch_device) for each in trainers]

    found: dict[Row, dict[str, Outcome]] = {
        row: {} for row in ROWS if row.config in options.configs
    }
    without: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        for row, outcomes in found.items():
            config = _config_of(row, Path(folder))
            outcomes.update({each.name: measure(each, row.scene, config) for each in trainers})
            if row.switch_off and options.only != "peer":
                row.switch_off(config := copy.deepcopy(config))
                if (key := json.dumps(config)) not in without:
                    without[key] = measure(trainers[0], row.scene, config)
                outcomes["off"] = without[key]
            note(f"{row.config}: {'; '.join(f'{k} {each}' for k, each in outcomes.items())}")

    print_table(
        ["Capability", "Config", *(each.name for each in trainers), "Reward with it off"],
        [
            [
                row.capability,
                f"`{row.config}`",
                *(outcomes[each.name] for each in trainers),
                f"{outcomes['off'].reward:.2f}" if "off" in outcomes else "",
            ]
            for row, outcomes in found.items()
        ],
    )
    bars = [bar for row, outcomes in found.items() for bar in bars_of(row, outcomes)]
    figures = {r.config: {k: o._asdict() for k, o in each.items()} for r, each in found.items()}
    return conclude(bars, {"outcomes": figures}, options.json)


if __name__ == "__main__":
    sys.exit(main())
