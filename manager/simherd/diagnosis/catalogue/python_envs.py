"""Mistakes in a Python environment, or in the function that builds it."""

from __future__ import annotations

from simherd.diagnosis.signatures import KnownCause, Restart, Signature

CAUSES = (
    KnownCause(
        "factory-not-callable",
        "What was passed is not a function that builds a gymnasium.Env or a BaseEnv.",
        'Pass a function for each: [lambda: gymnasium.make("CartPole-v1")] * 4, not '
        '[gymnasium.make("CartPole-v1")] * 4. Each worker then builds its own.',
        Restart.USELESS,
    ),
    KnownCause(
        "factory-unpicklable",
        "The function has captured something that cannot leave its process, such as a lock.",
        "Create that object inside the function, so that each worker makes its own.",
        Restart.USELESS,
    ),
    KnownCause(
        "old-gym-api",
        "The environment follows the API of OpenAI Gym, not Gymnasium's.",
        "Port it to Gymnasium, or wrap it: shimmy.GymV21CompatibilityV0(env=env), or "
        "GymV26CompatibilityV0 for Gym 0.26 (pip install shimmy).",
        Restart.USELESS,
    ),
    KnownCause(
        "env-raises",
        "An environment's constructor, `reset` or `step` raised an exception.",
        "See the traceback. To stop there in a debugger, use in_process=True or --in-process.",
        Restart.IF_IT_RAN_BEFORE,
        (Signature("The environment raised {env_error}", fact="env_error"),),
    ),
)
