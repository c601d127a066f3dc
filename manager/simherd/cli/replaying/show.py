"""`--show`: the last steps of a recording, by agent and sensor, with the actions that followed."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from simherd.cli.replaying.stored import StoredFailure
from simherd.guarded_read import as_damage
from simherd.recording.answers import GROUP_REWARD, REWARD, AgentTable
from simherd.recording.reader import Command
from simherd.specs import Array

_MOST_PRINTED_VALUES = 512
_LINE_WIDTH = 100


def last_steps(failure: StoredFailure, count: int) -> list[dict[str, Any]]:
    """The values are arrays. A step's actions are part of the next step's command."""
    steps = []
    for exchange, following in itertools.pairwise([*failure.recording.latest, None]):
        if exchange and exchange.answer and not exchange.is_digest:
            command = following.command if following else None
            agents = [
                agent
                for behavior, table in exchange.answer.items()
                for agent in _agents(behavior, table, command)
            ]
            is_reset = command is not None and command.actions is None and not command.request
            steps.append({"step": exchange.step, "agents": agents, "then_reset": is_reset})
    return steps[-count:]


def _agents(behavior: str, table: AgentTable, command: Command | None) -> Iterator[dict[str, Any]]:
    actions = command.actions.get(behavior) if command and command.actions else None
    requests = {}
    if command and command.request:
        from simherd.python_envs.recorded_requests import describe_request

        with as_damage():
            requests = describe_request(command.request)
    for row, agent in enumerate(table.agent_id.tolist()):
        columns = {label: values[row] for label, values in table.columns.items()}
        acts = actions is not None and row < len(actions[0])
        yield {
            "behavior": behavior,
            "agent": agent,
            "ended": bool(table.ended[row]),
            "reward": columns.pop(REWARD),
            "group_reward": columns.pop(GROUP_REWARD, np.float32(0)),
            "sensors": columns,
            "continuous_actions": actions[0][row] if actions and acts else None,
            "discrete_actions": actions[1][row] if actions and acts else None,
            "request": requests.get(agent),
        }


def describe_steps(failure: StoredFailure, steps: list[dict[str, Any]]) -> Iterator[str]:
    launch = failure.launch
    yield f"Worker {launch.worker_id}, with seed {launch.seed}."
    if not steps:
        yield "The recording has no step in full."
    for step in steps:
        yield f"\nStep {step['step']}"
        for agent in step["agents"]:
            group = f", group reward {agent['group_reward']:.6g}" * bool(agent["group_reward"])
            ended = ", episode ended" * agent["ended"]
            yield (
                f"  Agent {agent['agent']} of {agent['behavior']}: reward {agent['reward']:.6g}"
                f"{group}{ended}"
            )
            for label, values in agent["sensors"].items():
                yield _line(label, values)
            for kind in ("continuous", "discrete"):
                if (values := agent[f"{kind}_actions"]) is not None and values.size:
                    yield _line(f"-> {kind} actions", values)
            if agent["request"]:
                yield f"    -> {agent['request']}"
        if step["then_reset"]:
            yield "  -> reset"
    if failure.end:
        yield f"\n{failure.end.cause.report()}"


def _line(label: str, values: Array) -> str:
    prefix = f"    {label}: "
    if values.size > _MOST_PRINTED_VALUES:
        return (
            f"{prefix}{' x '.join(map(str, values.shape))} values from {values.min():.6g} to "
            f"{values.max():.6g}, with a mean of {values.mean():.6g} (--json has them all)"
        )
    return prefix + np.array2string(
        values,
        max_line_width=_LINE_WIDTH,
        prefix=prefix,
        threshold=sys.maxsize,
        formatter={"float_kind": lambda value: f"{value:.6g}"},
    )


def json_value(values: Array | np.generic) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return np.where(np.isfinite(values), values.astype(object), values.astype(str)).tolist()
    return values.tolist()
