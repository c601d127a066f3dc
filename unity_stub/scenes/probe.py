"""A scene for testing the wire, in which every value is known beforehand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from uuid import UUID

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Entities, Image, Reading, Vector
from unity_stub.side_channels import FLOAT_PROPERTIES

ECHO_CHANNEL = UUID("5b1d0c3e-7a42-4f69-9c18-2e6d8a0b4f77")
HEIGHT, WIDTH = 6, 8
EPISODE_LENGTH = 5

_TEAM_0 = Behavior(
    "Probe",
    sensors=(
        Image("Camera", 3, HEIGHT, WIDTH),
        Entities("Entities", capacity=4, features=3),
        Image("FloatImage", 3, HEIGHT, WIDTH, png=False),
        Vector("Goal", 2, goal=True),
        Image("Gray", 1, HEIGHT, WIDTH),
        Image("Grid", 4, HEIGHT, WIDTH, rendered=False),
        Image("StackingSensor_size2_Camera", 3, HEIGHT, WIDTH, stack=2),
        Image("StackingSensor_size2_Gray", 1, HEIGHT, WIDTH, stack=2),
        Vector("VectorSensor_size8", 8),
    ),
    continuous=2,
    branches=(3, 2),
)


def picture(agent_id: int, step: int, planes: int = 3) -> Reading:
    """The bytes of every image: `(40 id + 8 step + 50 plane + 16 row + 3 column) mod 256`."""
    plane, row, column = np.indices((planes, HEIGHT, WIDTH))
    values: Reading = 40 * agent_id + 8 * step + 50 * plane + 16 * row + 3 * column
    return (values % 256).astype(np.uint8)


class Probe(Scene):
    """Not for learning. `step` counts an episode's actions: 0 at its first decision, 5 at its end.

    Ids are 0, 1, 2, ... and never change. An agent plays for `Probe?team=<id mod 2>` in group
    `1 + id mod 2`. It decides at every academy step, with 2 continuous actions and branches of 3
    and 2. After 5 actions team 0 finishes and team 1 is interrupted, so the next message has
    every id twice. Rewards are 0 at step 0; then `id + step / 8`, and `step / 2` for the group.
    Agents with `id mod 4 >= 2` forbid index 1 of the first branch at step 2; until then they have
    no mask, and the others never have one.

    Observations, in order, with images of 6 rows by 8 columns and the value `picture / 255`:

    0. Camera: RGB PNG.
    1. Entities: 4 by 3. Row r is `[id, step, r + 1]` for r < step mod 5, and zero otherwise.
    2. FloatImage: the camera's picture, uncompressed, in the package's layout.
    3. Goal: a goal signal, `[1, 0]` for even ids and `[0, 1]` for odd.
    4. Gray: one channel, the mean of the camera's planes, as an RGB PNG.
    5. Grid: four planes in two PNGs, with no mapping.
    6. Stacked camera: the pictures of step - 1 (black at step 0) and step; mapping 0 to 5.
    7. Stacked gray: likewise; mapping `[0, 0, 0, 1, 1, 1]`.
    8. Vector: id, step, the last action (2 continuous, 2 discrete; zeros at step 0), the
       environment parameter `probe` (default 0), and the number of areas.

    A RESET returns to step 0 but, as in Unity, leaves the stacks filled.
    Messages on `ECHO_CHANNEL` and float properties come back unchanged with the next step.
    """

    behaviors = (_TEAM_0, replace(_TEAM_0, team=1))
    agents_per_area = 4

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._areas = areas
        self._steps = [0] * self.slots
        self._last_actions = [_TEAM_0.zero_action] * self.slots
        for channel in (ECHO_CHANNEL, FLOAT_PROPERTIES):
            academy.channels.register(channel, partial(academy.channels.send, channel))

    def start(self) -> None:
        groups = [self.academy.new_group() for _ in self.behaviors]
        for slot in range(self.slots):
            self.academy.spawn(self.behaviors[slot % 2], slot).group = groups[slot % 2]

    def begin_episode(self, agent: Agent) -> None:
        self._steps[agent.slot] = 0
        self._last_actions[agent.slot] = _TEAM_0.zero_action

    def observe(self, agent: Agent) -> Sequence[Reading]:
        step, action = self._steps[agent.slot], self._last_actions[agent.slot]
        rgb, grid = picture(agent.id, step), picture(agent.id, step, planes=4)
        entities = np.array([[agent.id, step, row + 1] for row in range(step % 5)]).reshape(-1, 3)
        goal = np.arange(2) == agent.id % 2
        parameter = self.academy.channels.parameter("probe", 0.0)
        vector = [agent.id, step, *action.continuous, *action.discrete, parameter, self._areas]
        return rgb, entities, rgb, goal, rgb, grid, rgb, rgb, np.array(vector)

    def mask(self, agent: Agent) -> Sequence[bool]:
        return False, agent.id % 4 >= 2 and self._steps[agent.slot] == 2, False, False, False

    def act(self, decided: Sequence[Agent]) -> None:
        for agent in decided:
            step = self._steps[agent.slot] = self._steps[agent.slot] + 1
            self._last_actions[agent.slot] = agent.action
            agent.reward += agent.id + step / 8
            agent.group_reward += step / 2
            if step == EPISODE_LENGTH:
                self.academy.end_episode(agent, interrupted=agent.behavior.team == 1)

    def expert(self, agent: Agent) -> Action:
        return _TEAM_0.zero_action  # rewards do not depend on actions
