"""The path of a step without its processes: from Unity's bytes to the caller's arrays, and back."""

import contextlib

import pytest

from simherd import agent_codec
from simherd.diagnosis.evidence import KnownFailure
from simherd.unity.communicator import Communicator, parse
from tests.unity import wire


class Session:
    def __init__(self, package="3.0.0", communicator="1.5.0", brains=None, **options):
        self.communicator = Communicator(parse(wire.hello(package, communicator)), **options)
        self.codec = agent_codec.AgentCodec()
        self._unannounced = [wire.brain(continuous=2)] if brains is None else brains

    def receive(self, message):
        step = self.communicator.read_step(parse(message))
        header, raw = agent_codec.write_step(step.entries, step.new_specs)
        steps, self.superseded = self.codec.read_step(header, memoryview(b"".join(raw)))
        return steps

    def step(self, *agents):
        """The decision and terminal steps of the one behavior."""
        brains, self._unannounced = self._unannounced, []
        return self.receive(wire.step({wire.BEHAVIOR: agents}, brains))[wire.BEHAVIOR]

    def observe(self, observation):
        decisions, _ = self.step(wire.agent(7, observation))
        return decisions.obs[0][0]

    def act(self, actions):
        header, raw = self.codec.write_actions(actions)
        return self.communicator.act(
            agent_codec.read_actions(header, memoryview(b"".join(raw))), []
        )

    @property
    def spec(self):
        return self.codec.specs[wire.BEHAVIOR]


@contextlib.contextmanager
def raises_failure(code, *words):
    with pytest.raises(KnownFailure) as caught:
        yield caught
    assert caught.value.code == code, caught.value.summary
    for word in words:
        assert word in caught.value.summary
