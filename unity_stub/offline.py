"""Scenes played by a script, with no trainer."""

from collections.abc import Callable, Sequence

from unity_stub.academy import Academy
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.report import Report
from unity_stub.scenes import Scene
from unity_stub.sensors import Reading
from unity_stub.side_channels import SideChannels

Policy = Callable[[Scene, Agent], Action]
Watcher = Callable[[Agent, Sequence[Reading]], None]


class ScriptedBrain:
    """Plays a scene with one scripted policy for all agents.

    `watch` is called for each entry, after the agent's new action has been chosen.
    """

    def __init__(
        self,
        scene: type[Scene],
        policy: Policy,
        *,
        seed: int,
        agents: int,
        watch: Watcher = lambda agent, readings: None,
    ) -> None:
        self._policy = policy
        self._watch = watch
        channels = SideChannels(Report(None), print)
        self.academy = Academy(scene, self, channels, seed=seed, agents=agents)

    def register(self, behavior: Behavior) -> None:
        pass

    def put(self, agent: Agent, readings: Sequence[Reading]) -> None:
        if not agent.done:
            agent.action = self._policy(self.academy.scene, agent)
        self._watch(agent, readings)

    def decide(self) -> bool:
        return False
