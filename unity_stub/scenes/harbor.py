"""Two behaviors at once: tugs with hybrid actions, and cranes that start work later."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Reading, Vector

_FLAGS = 3
_TUG_SPEED = 0.06
_BERTH_RADIUS = 0.15
_CRANES_ARRIVE = 61  # at this academy step their key is listed once before it is announced
_HOOK_SPEEDS = {1: -0.04, 2: 0.04}

_TUG = Behavior(
    "Tug",
    sensors=(Vector("Cargo", _FLAGS), Vector("Navigation", 4)),
    continuous=2,
    branches=(_FLAGS,),
    decision_period=2,
    max_step=80,
)
_CRANE = Behavior(
    "Crane",
    sensors=(Vector("Hook", 1), Vector("StackingSensor_size2_Load", 1, stack=2)),
    branches=(3,),
    decision_period=3,
    max_step=90,
)


@dataclass
class _Voyage:
    """The state of one tug's episode. Positions are complex numbers, x + iy."""

    position: complex
    berth: complex
    cargo: int


@dataclass
class _Lift:
    """The state of one crane's episode."""

    hook: float
    load: float
    drift: float


class Harbor(Scene):
    """Every slot has a tug and, from academy step 61, a crane. Actions repeat between decisions.

    A tug steers to its berth (2 continuous) under the flag of its cargo (a branch of 3). It earns
    the distance made good and 1 on arrival; a step costs 0.01, and 0.03 under the wrong flag.
    A crane holds or moves its hook (a branch of 3), and earns up to 1/90 a step for keeping it
    over a drifting load.
    """

    behaviors = (_TUG, _CRANE)
    agents_per_area = 8

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._voyages: dict[int, _Voyage] = {}
        self._lifts: dict[int, _Lift] = {}

    def begin_episode(self, agent: Agent) -> None:
        a, b, c, d = self.random.uniform(-1, 1, 4).tolist()
        if agent.behavior is _TUG:
            cargo = int(self.random.integers(_FLAGS))
            self._voyages[agent.slot] = _Voyage(complex(a, b), complex(c, d), cargo)
        else:
            self._lifts[agent.slot] = _Lift(hook=a / 2, load=b / 2, drift=c * 0.02)

    def observe(self, agent: Agent) -> Sequence[Reading]:
        if agent.behavior is _CRANE:
            lift = self._lifts[agent.slot]
            return np.array([lift.hook]), np.array([lift.load - lift.hook])
        voyage = self._voyages[agent.slot]
        here, way = voyage.position, voyage.berth - voyage.position
        return np.arange(_FLAGS) == voyage.cargo, np.array(
            [here.real, here.imag, way.real, way.imag]
        )

    def act(self, decided: Sequence[Agent]) -> None:
        for tug in self.academy.agents[_TUG]:
            if tug.episode_length:  # it stays moored until its first decision
                self._sail(tug)
        for crane in self.academy.agents.get(_CRANE, ()):
            self._lift(crane)
        if not self._lifts and self.academy.total_steps >= _CRANES_ARRIVE:
            for slot in range(self.slots):
                self.academy.spawn(_CRANE, slot)

    def _sail(self, tug: Agent) -> None:
        voyage = self._voyages[tug.slot]
        before = abs(voyage.berth - voyage.position)
        voyage.position += complex(*map(_within_one, tug.action.continuous)) * _TUG_SPEED
        after = abs(voyage.berth - voyage.position)
        tug.reward += before - after - (0.01 if tug.action.discrete[0] == voyage.cargo else 0.03)
        if after < _BERTH_RADIUS:
            tug.reward += 1.0
            self.academy.end_episode(tug)

    def _lift(self, crane: Agent) -> None:
        lift = self._lifts[crane.slot]
        lift.hook = _within_one(lift.hook + _HOOK_SPEEDS.get(crane.action.discrete[0], 0.0))
        lift.load += lift.drift
        if abs(lift.load) > 1:
            lift.drift = -lift.drift
        crane.reward += max(1 - 2 * abs(lift.load - lift.hook), 0.0) / _CRANE.max_step

    def expert(self, agent: Agent) -> Action:
        if agent.behavior is _CRANE:
            lift = self._lifts[agent.slot]
            gap = lift.load - lift.hook
            return Action(discrete=(0 if abs(gap) < 0.06 else 1 if gap < 0 else 2,))
        voyage = self._voyages[agent.slot]
        way = (voyage.berth - voyage.position) / (_TUG_SPEED * _TUG.decision_period)
        return Action((_within_one(way.real), _within_one(way.imag)), (voyage.cargo,))


def _within_one(value: float) -> float:
    return min(max(value, -1.0), 1.0)
