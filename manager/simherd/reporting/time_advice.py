"""The last word of a run: where its time went, and what would make it faster."""

from __future__ import annotations

from typing import NamedTuple

_FEW_AGENTS = 64
"""In one step of a simulator. With fewer, the exchange costs more than its agents do."""


class TimeSpent(NamedTuple):
    """In seconds, as the trainer saw it."""

    simulators: float
    acting: float
    learning: float
    agents_per_step: float
    spare_cores: float
    """While steps were being collected."""
    transport: float = 0.0
    """Only on Ray. There, `simulators` and `acting` are the wait for collectors, split as their
    own time is."""

    @property
    def total(self) -> float:
        return self.simulators + self.acting + self.learning + self.transport


def describe_time(spent: TimeSpent) -> str:
    simulators, acting, learning = (seconds / spent.total for seconds in spent[:3])
    transport = f", {spent.transport / spent.total:.0%} transport" if spent.transport else ""
    return (
        f"Time: {simulators:.0%} waiting for simulators, {acting:.0%} acting, "
        f"{learning:.0%} learning{transport}. {_advice(spent)}"
    )


def _advice(spent: TimeSpent) -> str:
    if spent.learning > spent.simulators + spent.acting:
        return (
            "Neither more simulators nor more agents will help much: most of it is learning, which "
            "follows batch_size, the number of gradient steps, and the network's size."
        )
    if spent.transport:
        flag = (
            "collectors (--collectors)"
            if spent.acting > spent.simulators
            else "simulators (--num-envs)"
        )
        return f"More {flag} will help, as long as the nodes have cores to spare."
    if spent.simulators > spent.acting and spent.spare_cores >= 0.5:
        return "Cores were idle meanwhile, so more simulators will help (--num-envs)."
    if spent.agents_per_step < _FEW_AGENTS:
        return (
            f"A simulator's step has {spent.agents_per_step:.0f} agents on average, so more agents "
            "in a scene will help (--num-areas, or more copies of the training area)."
        )
    return "Neither more simulators nor more agents will help much: this machine's cores are busy."
