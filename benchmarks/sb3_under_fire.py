"""Unmodified Stable-Baselines3 PPO learns through HerdVecEnv while workers are being killed.

A thread sends SIGKILL to a random worker every few seconds, from the start until the task is
solved: the mean of the last 100 episodes reaches CartPole's registered threshold, or 90% of the
way from random play to the expert on `balance`. Episodes that a kill cut short are left out of
that mean, and every kill must show in `info` with its signal.
"""

import contextlib
import logging
import random
import sys
import threading
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import gymnasium
import psutil
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

from benchmarks.command import Bar, conclude, new_parser, note
from benchmarks.solving import WINDOW, solved_rewards
from benchmarks.vector_envs import cartpole
from simherd import UnityPlayer
from simherd.adapters.sb3 import HerdVecEnv

_MOST_STEPS = 1_000_000


class Trial:
    """Kills workers while Stable-Baselines3 trains, and notes when the task is solved."""

    def __init__(self, envs: HerdVecEnv, threshold: float, kill_every_s: float, seed: int) -> None:
        self.kills = 0
        self.signals: list[str | None] = []
        self._envs = envs
        self._threshold = threshold
        self._kill_every_s = kill_every_s
        self._random = random.Random(seed)
        self._rewards: deque[float] = deque(maxlen=WINDOW)
        self._lock = threading.Lock()
        self._is_over = threading.Event()

    @property
    def is_solved(self) -> bool:
        return len(self._rewards) == WINDOW and fmean(self._rewards) >= self._threshold

    def train(self, model: PPO) -> None:
        killer = threading.Thread(target=self._kill_now_and_then)
        killer.start()
        try:
            model.learn(_MOST_STEPS, callback=self._on_step)
        finally:
            self._is_over.set()
            killer.join()

    def _on_step(self, variables: dict[str, Any], _: dict[str, Any]) -> bool:
        infos = variables["infos"]
        causes = {
            id(info["env_exited"]): info["env_exited"] for info in infos if "env_exited" in info
        }
        self.signals += [cause.signal for cause in causes.values()]
        whole = (info for info in infos if "episode" in info and "env_exited" not in info)
        self._rewards.extend(float(info["episode"]["r"]) for info in whole)
        with self._lock:
            if self.is_solved and len(self.signals) >= self.kills:
                self._is_over.set()
        return not self._is_over.is_set()

    def _kill_now_and_then(self) -> None:
        while not self._is_over.wait(self._kill_every_s):
            with self._lock, contextlib.suppress(psutil.NoSuchProcess):
                # One at a time: two deaths within one step would show as one truncation.
                if len(self.signals) == self.kills and not self._is_over.is_set():
                    pids = [worker.pid for worker in self._envs.workers if worker.pid]
                    psutil.Process(self._random.choice(pids)).kill()
                    self.kills += 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("sb3_under_fire", __doc__, has_peer=False)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kill-every", type=float, default=4.0, metavar="SECONDS")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    logging.getLogger("simherd").setLevel(logging.ERROR)
    tasks: dict[str, tuple[list[Any], Any]] = {
        "CartPole-v1": ([cartpole] * 8, gymnasium.spec("CartPole-v1").reward_threshold),
        "stub:balance": ([UnityPlayer("stub:balance")] * 4, solved_rewards("balance")["3DBall"]),
    }
    bars, figures = [], {}
    for name, (sources, threshold) in tasks.items():
        note(name)
        with contextlib.closing(HerdVecEnv(sources, max_lifetime_restarts=-1)) as envs:
            model = PPO("MlpPolicy", VecMonitor(envs), n_steps=256, batch_size=256, seed=args.seed)
            trial = Trial(envs, threshold, args.kill_every, args.seed)
            trial.train(model)
        figures[name] = {"steps": model.num_timesteps, "kills": trial.kills}
        outcome = f"{'solved' if trial.is_solved else 'not solved'} at step {model.num_timesteps:,}"
        named = trial.signals.count("SIGKILL")
        bars += [
            Bar(name, outcome, f"a mean reward of {threshold:.4g}", trial.is_solved),
            Bar(
                f"{name}: kills named in `info`",
                f"{named} of {trial.kills}",
                "all",
                named == trial.kills > 0,
            ),
        ]
    return conclude(bars, figures, args.json)


if __name__ == "__main__":
    sys.exit(main())
