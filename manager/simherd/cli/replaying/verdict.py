"""Says what a replay has shown, in words and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from simherd.cli.replaying.compare import Difference
from simherd.cli.replaying.play import Attempt
from simherd.cli.replaying.stored import StoredFailure, StoredPython

_REPEATABLE_UNITY = """To make a Unity scene repeatable:
  - Draw random numbers from UnityEngine.Random, which ML-Agents seeds. Do not call
    Random.InitState with the time, and give any System.Random a seed drawn from it.
  - Move things in FixedUpdate and OnActionReceived. Update, Time.deltaTime and the real time
    differ between runs. Set an Animator that moves colliders to update with the physics.
  - Use the same build on the same machine. The Editor and a player may round differently.
Physics still repeats only roughly, so --tries N may bring the failure back."""
_REPEATABLE_PYTHON = """To make an environment repeatable:
  - Call super().reset(seed=seed), and draw every random number from self.np_random.
  - Do not read the clock, or iterate over a set of strings.
  - Draw none while it is built, unless you seed it there.
Until then, --tries N may bring the failure back."""


def describe(failure: StoredFailure, attempt: Attempt, tries: int) -> str:
    lines = [_headline(failure, attempt) + f" That was try {tries}." * (tries > 1)]
    if attempt.cause and not (failure.end and attempt.cause is failure.end.cause):
        lines.append(dataclasses.replace(attempt.cause, step=None).report())
    lines += _differences(attempt)
    if attempt.unrecorded:
        lines.append(
            f"Steps that could not be sent as they were: {len(attempt.unrecorded)}. They held "
            f"objects of class {', '.join(sorted(set(attempt.unrecorded.values())))}, and only "
            "plain data and arrays are recorded."
        )
    if attempt.outcome == "survived" and failure.end and not attempt.first_difference:
        lines.append(
            "If you have not changed the simulator, the cause lay outside what it was sent, such "
            "as a lack of memory, a kill, or the timing of threads."
        )
    if attempt.departure and not attempt.reproduced:
        is_python = isinstance(failure.launch.source, StoredPython)
        lines.append(_REPEATABLE_PYTHON if is_python else _REPEATABLE_UNITY)
    if not attempt.reproduced:
        lines.append("--show prints the last recorded steps.")
    return "\n".join(lines)


def _headline(failure: StoredFailure, attempt: Attempt) -> str:
    step, end, at = failure.recording.last_step, failure.end, attempt.failed_at
    if attempt.reproduced and not end:
        return f"Reproduced: the simulator failed in step {at}, where the recording stops."
    if attempt.reproduced and end:
        when = f"the same step, {step}" if at == step else f"step {at}, not {step}"
        return f"Reproduced: the same cause ({end.cause.code}) came at {when}."
    if at:
        return f"Not reproduced: the simulator had another failure, at step {at} of {step}."
    if attempt.unrecorded and not attempt.departure:
        return "Not reproduced, but the recording is incomplete. The fault may still be there."
    if attempt.departure:
        return (
            f"Not reproduced: the simulator diverged from the recording at step "
            f"{attempt.departure.step} of {step}. So this does not show that the fault is fixed."
        )
    return f"Not reproduced: the simulator is now past step {step} unharmed."


def _differences(attempt: Attempt) -> Iterator[str]:
    first, departure = attempt.first_difference, attempt.departure
    if not first:
        yield "No answer differed from the recording."
        return
    kind = "That is rounding noise" if first.is_noise else "That is another trajectory, not noise"
    if not (first.is_noise or departure):
        kind = "Those values had exploded, and now do not"
    yield f"The answers first differed at step {first.step}: {first.what}. {kind}."
    if departure and departure is not first:
        yield f"From step {departure.step} on, it was another trajectory: {departure.what}."


def as_json(failure: StoredFailure, attempt: Attempt, tries: int) -> dict[str, Any]:
    first, departure = attempt.first_difference, attempt.departure
    return {
        "reproduced": attempt.reproduced,
        "diverged_at": first and first.step,
        "outcome": attempt.outcome,
        "step": failure.recording.last_step,
        "failed_at": attempt.failed_at,
        "difference": first and _plain(first),
        "left_trajectory_at": departure and departure.step,
        "unrecorded_steps": len(attempt.unrecorded),
        "tries": tries,
        "cause": attempt.cause and attempt.cause.to_dict(),
        "recorded_cause": failure.end and failure.end.cause.to_dict(),
        "recording": str(failure.recording.path),
    }


def _plain(difference: Difference) -> dict[str, Any]:
    facts = dataclasses.asdict(difference)
    del facts["size"]
    return facts | {"is_noise": difference.is_noise}
