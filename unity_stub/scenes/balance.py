"""Keep a ball on a tilting plate."""

import math
from collections.abc import Sequence

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Reading, Vector

_PERIOD = 5
_SECONDS = 0.02 * _PERIOD  # between decisions
_TURN = math.radians(10)  # per decision, at full action
_MAX_TILT = 0.5
_EDGE = 2.5
_ROLLING = 5 / 7  # a solid ball's share of the acceleration that a sliding one would have

# Rows of the state, which is also the observation. Each pair is (x, z).
_TILT, _POSITION, _VELOCITY = slice(0, 2), slice(2, 4), slice(4, 6)
_HEIGHT, _CLIMB = 6, 7


class Balance(Scene):
    """The actions turn the plate about two axes: 0.1 a decision, and -1 when the ball falls.

    Observed: tilt (2), the ball's position (2) and velocity (2), its height and rate of climb.
    The parameter `gravity` is read for each episode, and each fall records `Balance/Fall Speed`.
    """

    behaviors = (
        Behavior(
            "3DBall",
            sensors=(Vector("VectorSensor_size8", 8),),
            continuous=2,
            decision_period=_PERIOD,
            max_step=1000,
        ),
    )
    agents_per_area = 12

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._state = np.zeros((8, self.slots), np.float32)
        self._readings = [(column,) for column in self._state.T]  # views, so always current
        self._pull = np.zeros(self.slots, np.float32)
        self._falling: dict[Agent, int] = {}  # the academy step at which each ball goes over

    def begin_episode(self, agent: Agent) -> None:
        tilt_x, tilt_z, x, z = self.random.uniform(-1, 1, 4).tolist()
        tilt_x, tilt_z, x, z = tilt_x * _TURN, tilt_z * _TURN, x * 1.5, z * 1.5
        self._state[:, agent.slot] = tilt_x, tilt_z, x, z, 0, 0, -(x * tilt_x + z * tilt_z), 0
        self._pull[agent.slot] = self.academy.channels.parameter("gravity", 9.81) * _ROLLING
        self._falling.pop(agent, None)

    def observe(self, agent: Agent) -> Sequence[Reading]:
        return self._readings[agent.slot]

    def act(self, decided: Sequence[Agent]) -> None:
        if decided:  # all of them or none, in slot order
            self._roll(decided)
        if self._falling:
            now = self.academy.total_steps
            for agent in [agent for agent, step in self._falling.items() if step <= now]:
                speed = math.hypot(*self._state[_VELOCITY, agent.slot].tolist())
                self.academy.channels.record_stat("Balance/Fall Speed", speed)
                agent.reward = -1.0
                self.academy.end_episode(agent)

    def _roll(self, agents: Sequence[Agent]) -> None:
        """Simulate a whole decision period for every plate, in one pass."""
        state = self._state
        tilt, position, velocity = state[_TILT], state[_POSITION], state[_VELOCITY]
        turn = np.array([agent.action.continuous for agent in agents], np.float32).T
        turned = _clamp(tilt + _clamp(turn, 1.0) * _TURN, _MAX_TILT)
        gain = np.sin((tilt + turned) * 0.5) * self._pull * _SECONDS
        tilt[:] = turned
        position += (velocity + gain * 0.5) * _SECONDS
        velocity += gain
        drop = position * tilt
        height = -drop[0] - drop[1]
        state[_CLIMB] = (height - state[_HEIGHT]) / _SECONDS
        state[_HEIGHT] = height

        for agent in agents:
            agent.reward = 0.1
        over = np.abs(position) > _EDGE
        for axis, slot in zip(*over.nonzero(), strict=True):
            # Falls come between decisions, which is what makes terminal-only messages.
            beyond = abs(position[axis, slot]) - _EDGE
            share = beyond / max(abs(velocity[axis, slot]) * _SECONDS, beyond)
            steps_from_now = min(int((1 - share) * _PERIOD), _PERIOD - 1)
            self._falling[agents[slot]] = self.academy.total_steps + steps_from_now

    def expert(self, agent: Agent) -> Action:
        state = self._state[:, agent.slot]
        wanted = -0.25 * state[_POSITION] - 0.35 * state[_VELOCITY]
        return Action(_clamp((wanted - state[_TILT]) / _TURN, 1.0).tolist())


def _clamp(values: Reading, limit: float) -> Reading:
    clamped: Reading = np.minimum(np.maximum(values, -limit), limit)  # np.clip is slower
    return clamped
