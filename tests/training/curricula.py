"""Small curricula, as settings and as objects."""

from simherd.settings import RunSettings
from simherd.training.curriculum import Curriculum


def lessons(*criteria, behavior="3DBall"):
    """Lesson n has the value 10 + n."""
    return {
        "curriculum": [
            {
                "name": f"Lesson{number}",
                "value": {"sampler_type": "constant", "sampler_parameters": {"value": 10 + number}},
                **({"completion_criteria": {"behavior": behavior, **each}} if each else {}),
            }
            for number, each in enumerate([*criteria, None])
        ]
    }


def curriculum(**parameters):
    return Curriculum(RunSettings.model_validate({"environment_parameters": parameters}))
