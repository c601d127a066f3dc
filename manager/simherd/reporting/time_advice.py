"""The line at a run's end that says where its time went, and what would make it faster."""

from __future__ import annotations

from typing import Literal, NamedTuple

SimulatorKind = Literal["build", "editor", "started by hand", "gymnasium", "python", "in process"]
"""`python` may be a Gymnasium environment or a `BaseEnv`."""

_FEW_AGENTS = 64
"""With fewer agents in a simulator's step, the exchange costs more than its agents do."""
_MUCH_DOWNTIME = 0.2
_MORE_SIMULATORS: dict[SimulatorKind, str] = {
    "editor": "a build with several simulators will help (--env with --num-envs)",
    "started by hand": "starting more players will help (--num-envs)",
}
_MORE_AGENTS: dict[SimulatorKind, str] = {
    "gymnasium": "more environments in a worker will help (--envs-per-worker, and --num-envs too)",
    "python": "more agents in each environment will help",
    "in process": "more environments will help (--num-envs)",
}
_MORE_AGENTS_IN_UNITY = (
    "more agents in a scene will help (more copies of the training area, or --num-areas if the "
    "scene has a Training Area Replicator)"
)


class TimeSpent(NamedTuple):
    """The seconds that a run spent on each activity, as the trainer saw them."""

    simulators: float
    acting: float
    learning: float
    agents_per_step: float
    spare_cores: float
    """The cores that were idle while steps were being collected."""
    transport: float = 0.0
    """Only on Ray. There, `simulators` and `acting` are the wait for collectors, split as their
    own time is."""
    kind: SimulatorKind = "build"
    failures: int = 0
    down: float = 0.0
    """For how long the average simulator was down after its failures."""
    held_back: float = 0.0
    """The part of `down` that the rate limit on restarts has added."""
    is_auto: bool = False
    """Whether the run has chosen the number of simulators itself."""

    @property
    def total(self) -> float:
        return self.simulators + self.acting + self.learning + self.transport


def describe_time(spent: TimeSpent) -> str:
    simulators, acting, learning = (seconds / spent.total for seconds in spent[:3])
    transport = f", {spent.transport / spent.total:.0%} transport" if spent.transport else ""
    failures = ""
    if spent.failures:
        times = "once" if spent.failures == 1 else f"{spent.failures} times"
        share = min(1.0, spent.down / spent.total)
        failures = f" Simulators failed {times}, and were down for {share:.0%} of the time."
    return (
        f"Time: {simulators:.0%} waiting for simulators, {acting:.0%} acting, "
        f"{learning:.0%} learning{transport}.{failures} {_advice(spent)}"
    )


def _advice(spent: TimeSpent) -> str:
    if spent.failures and spent.down > _MUCH_DOWNTIME * spent.total:
        meanwhile = " Until then, --restarts-rate-limit-n -1 saves the waits before restarts."
        is_held_back = spent.held_back > spent.down / 2
        return "Fixing those failures will help most (simherd replay)." + meanwhile * is_held_back
    if spent.learning > spent.simulators + spent.acting:
        return (
            "Neither more simulators nor more agents will help much: most of it is learning, which "
            "follows batch_size, the number of gradient steps, and the network's size."
        )
    if spent.transport and spent.is_auto:
        return "More nodes will help, and can join while it runs."
    if spent.transport:
        flag = (
            "collectors (--collectors)"
            if spent.acting > spent.simulators
            else "simulators (--num-envs)"
        )
        return f"More {flag} will help, as long as the nodes have cores to spare."
    if spent.simulators > spent.acting and spent.kind == "in process":
        return "Without --in-process, several environments can step side by side."
    if spent.simulators > spent.acting and spent.spare_cores >= 0.5 and not spent.is_auto:
        more = _MORE_SIMULATORS.get(spent.kind, "more simulators will help (--num-envs)")
        return f"Cores were idle meanwhile, so {more}."
    if spent.agents_per_step < _FEW_AGENTS:
        more = _MORE_AGENTS.get(spent.kind, _MORE_AGENTS_IN_UNITY)
        if spent.kind == "python" and spent.agents_per_step <= 1:
            more += ", or for Gymnasium --envs-per-worker"
        return f"A simulator's step has {spent.agents_per_step:.0f} agents on average, so {more}."
    return "Neither more simulators nor more agents will help much: this machine's cores are busy."
