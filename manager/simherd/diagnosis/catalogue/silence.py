"""Causes for which a process is alive, but sends nothing."""

from __future__ import annotations

from simherd.diagnosis.signatures import (
    GAVE_UP,
    SIMULATOR,
    UNCONNECTED,
    KnownCause,
    Restart,
    Signature,
)

_CSHARP_EXCEPTION = r"(?m)^(?P<exception>([A-Z][\w.]{0,80})?Exception): "
_CHECK_AGENTS = (
    "Set Behavior Type to Default in the agent's Behavior Parameters, and add a Decision "
    "Requester or call RequestDecision."
)

CAUSES = (
    KnownCause(
        "slow-start",
        "The player was still loading when the time for starting ran out.",
        "Raise --start-timeout (`start_timeout` in Python), or start fewer environments.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The player was likely still loading after {waited} s: its log kept growing.",
                symptoms=("silence",),
                fact="still_loading",
                unless=("crashed",),
            ),
        ),
    ),
    KnownCause(
        "never-connects",
        "The player runs but never dials in.",
        "Check that the first scene of the build has an active Agent, that no dialog is waiting, "
        "that a wrapper script passes its arguments on, and that the scripting backend is Mono. "
        "If it only loads slowly, raise --timeout-wait.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The player never connected: it tried port {tried} and gave up, while simherd "
                "listens on port {port}.",
                "Something changes the player's port. Remove any --mlagents-port that a wrapper "
                "script adds, and make the script pass its own arguments on.",
                marker=GAVE_UP,
                when=lambda seen: seen["tried"] != seen["port"],
                phases=UNCONNECTED,
                live="fail",
            ),
            Signature(
                "The player dialled the right port, {port}, but did not get through and gave up.",
                "Check that no firewall or virus scanner blocks it. If a script starts the player, "
                "it must set no proxy, and a container needs this machine's network "
                "(--network host).",
                marker=GAVE_UP,
                when=lambda seen: seen["tried"] == seen["port"],
                phases=UNCONNECTED,
                live="fail",
            ),
            Signature(
                "The player never connected to port {port} in {waited} s, likely because the "
                "script {wrapper} does not pass its arguments on.",
                'End the line that starts the player with "$@" (in a batch file, %*). The '
                "arguments tell the player its port. Its first scene also needs an active Agent.",
                symptoms=("silence",),
                phases=("launch",),
                fact="drops_arguments",
            ),
            Signature(
                "The player never connected to port {port} in {waited} s; it was {activity}.",
                "Check that the first scene of the build has an active Agent, and that no dialog "
                "is waiting. If it only loads slowly, raise --timeout-wait.",
                symptoms=("silence",),
                phases=("launch",),
                fact="mono",
                unless=("wrapper", "crashed", "stopped"),
            ),
            Signature(
                "The player never connected to port {port} in {waited} s; it was {activity}.",
                symptoms=("silence",),
                processes=SIMULATOR,
                phases=("launch",),
                unless=("crashed", "stopped"),
            ),
            Signature(
                "The player connected, but did not finish the handshake in {waited} s.",
                "See the end of its log. If the machine is just busy, raise --start-timeout.",
                symptoms=("silence",),
                processes=SIMULATOR,
                phases=("handshake",),
                unless=("crashed", "stopped"),
            ),
        ),
    ),
    KnownCause(
        "csharp-exception",
        "A script threw an exception. Unity logs it and stays alive.",
        "Fix the script at the first frame shown.",
        Restart.HELPS,
        (
            Signature(
                "The simulator connected, but no agent asked for a decision in {waited} s, perhaps "
                "because a script threw {exception}.",
                f"Fix the script at the first frame shown, if it sets up an agent. {_CHECK_AGENTS}",
                marker=_CSHARP_EXCEPTION,
                first_time_only=True,
                symptoms=("silence",),
                processes=SIMULATOR,
                phases=("reset",),
                unless=("crashed", "stopped"),
                ran_before=False,
            ),
            Signature(
                "The simulator sent no step for {waited} s, likely because a script threw "
                "{exception}.",
                marker=_CSHARP_EXCEPTION,
                first_time_only=True,
                symptoms=("silence",),
                processes=SIMULATOR,
                phases=("reset", "step"),
                unless=("crashed", "stopped"),
            ),
            Signature(
                "A script threw {exception}. Unity goes on, but that agent may not be working.",
                marker=_CSHARP_EXCEPTION,
                symptoms=("marker",),
                live="warn",
            ),
        ),
    ),
    KnownCause(
        "behavior-type",
        "The player connected, but no agent asks for a decision.",
        _CHECK_AGENTS,
        Restart.USELESS,
        (
            Signature(
                "The simulator connected, but no agent asked for a decision in {waited} s.",
                symptoms=("silence",),
                processes=SIMULATOR,
                phases=("reset",),
                unless=("crashed", "stopped"),
                ran_before=False,
            ),
        ),
    ),
    KnownCause(
        "step-hang",
        "A simulator or worker is alive but silent: an endless loop, a deadlock or a pause.",
        "A Python stack, if shown, is where it is stuck. If it was spinning, look for an endless "
        "loop; if idle, for a deadlock, agents that "
        "stopped requesting decisions, or Run In Background being off. If steps are just slow, "
        "raise --timeout-wait.",
        Restart.HELPS,
        (
            Signature(
                "The {process} sent nothing for {waited} s{doing}; it was {activity}.",
                "Find what stopped it: a person, a debugger or a job scheduler.",
                symptoms=("silence",),
                fact="stopped",
            ),
            Signature(
                "The {process} sent nothing for {waited} s{doing}; it was {activity}.",
                symptoms=("silence",),
                unless=("crashed",),
            ),
        ),
    ),
)
