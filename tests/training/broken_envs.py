"""A small task that can be learned, and for each finding a way to break it."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Doors(gymnasium.Env):
    """Pays for choosing the door that it shows. One input is constant, which is normal."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(2)
    length = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.door = 0, self.np_random.integers(2)
        return self.observe(), {}

    def step(self, action):
        reward = self.pay(action)
        self.steps, self.door = self.steps + 1, self.np_random.integers(2)
        return self.observe(), reward, self.steps == self.length, False, {}

    def observe(self):
        return np.array([self.door, 1 - self.door, 1], np.float32)

    def pay(self, action):
        return float(action == self.door)


class Sparse(Doors):
    def pay(self, action):
        return super().pay(action) * (self.np_random.random() < 0.01)


class Blind(Doors):
    def observe(self):
        return np.zeros(3, np.float32)


class OneDeadSensor(Doors):
    observation_space = spaces.Dict(doors=Doors.observation_space, rays=spaces.Box(0, 1, (2, 5, 5)))

    def observe(self):
        return {"doors": super().observe(), "rays": np.zeros((2, 5, 5), np.float32)}


class InMillimeters(Doors):
    def observe(self):
        return super().observe() * np.array([1, 5000, 1], np.float32)


class Deaf(Doors):
    def pay(self, action):
        return float(self.door)


class Unseeded(Doors):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng()
        return super().reset()


class DeafAndGusty(Deaf):
    """It repeats for a while, and then something unseeded happens."""

    age = 0

    def observe(self):
        self.age += 1
        return super().observe() + np.float32(np.random.default_rng().random() * (self.age > 50))


class Unpaid(Doors):
    def observe(self):
        return super().observe() + getattr(self, "last", 0)

    def pay(self, action):
        self.last = float(action)
        return 0.0


class FlatRate(Unpaid):
    def pay(self, action):
        return super().pay(action) + 0.1


class Lavish(Doors):
    def pay(self, action):
        return 1e5 * super().pay(action)


class Endless(Doors):
    length = None


class EndsAtOnce(Doors):
    length = 1


class Throttle(Doors):
    """More of the first action is always better, and the second does nothing."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def pay(self, action):
        return float(action[0]) if action[0] < 1 else 5.0


class Lottery(Doors):
    def pay(self, action):
        return self.np_random.normal()


class Decays(Doors):
    """Something is not reset between episodes, and after a while nothing pays."""

    age = 0

    def pay(self, action):
        self.age += 1
        return super().pay(action) * (self.age < 150)
