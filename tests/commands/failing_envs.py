"""Environments that fail when a ball, which drifts with the actions, reaches one corner."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces

CORNER = 1.0


class Ball(gymnasium.Env):
    observation_space = spaces.Box(-9, 9, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-0.5, 0.5, 2), 0
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + 0.3 * action + self.np_random.normal(0.03, 0.1, 2)
        self.steps += 1
        reward = self.fail() if self.place.min() > CORNER else 0.1
        return self.observe(), reward, False, self.steps >= 40, {}

    def observe(self):
        return np.array([self.steps / 40, *self.place], np.float32)

    def fail(self):
        return 0.0


class Raises(Ball):
    def fail(self):
        raise ValueError(f"in the corner at {self.place}")


class RaisesAnother(Ball):
    def fail(self):
        raise KeyError("corner")


class Segfaults(Ball):
    def fail(self):
        os.kill(os.getpid(), signal.SIGSEGV)


class Hangs(Ball):
    def fail(self):
        time.sleep(600)


class PaysNan(Ball):
    def fail(self):
        return float("nan")


class RaisesAtOnce(Ball):
    def step(self, action):
        raise ValueError("a typo in the fix")


class SeesALot(Raises):
    """Its observations are too large to be recorded whole, and travel in shared memory."""

    observation_space = spaces.Box(-9, 9, (2000,), np.float32)

    def observe(self):
        return np.append(np.resize(super().observe(), 1999), np.finfo(np.float32).max)


class SeesALotWithNoise(SeesALot):
    def observe(self):
        values = super().observe()
        values[1] = np.nextafter(values[1], np.float32(9))
        return values


class SeesALotElsewhere(SeesALot):
    def observe(self):
        values = super().observe()
        values[1234] += self.steps >= 2
        return values


class SeesImages(Raises):
    observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)

    def observe(self):
        return np.resize(np.clip(100 + 20 * super().observe(), 0, 255), (84, 84, 4)).astype(
            np.uint8
        )


class HasParts(Raises):
    observation_space = spaces.Dict(ball=Ball.observation_space, word=spaces.Text(3))
    action_space = spaces.Dict(push=Ball.action_space)

    def observe(self):
        return {"ball": super().observe(), "word": "abc"}

    def step(self, action):
        return super().step(action["push"])
