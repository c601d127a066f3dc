"""The `environment_parameters` block: samplers, and curricula made of them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from simherd.settings.section import Conflict, Count, Float32, Int32, Section, Text, Variant

TEAM_SUFFIX = "?team="


class SamplerParameters(Section):
    """The `sampler_parameters` block. Each `sampler_type` has a subclass."""

    seed: Int32 = -1


class ConstantParameters(SamplerParameters):
    value: Float32 = 0.0


class UniformParameters(SamplerParameters):
    min_value: Float32 = 0.0
    max_value: Float32 = 1.0

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_value > self.max_value:
            raise Conflict(
                f"min_value {self.min_value:g} is above max_value {self.max_value:g}. "
                "Give both, the smaller one as min_value",
                "min_value",
            )
        return self


class GaussianParameters(SamplerParameters):
    mean: Float32 = 1.0
    st_dev: Float32 = 1.0


class MultiRangeUniformParameters(SamplerParameters):
    intervals: Annotated[tuple[tuple[Float32, ...], ...], Field(min_length=1)] = ((0.0, 1.0),)

    @model_validator(mode="after")
    def _check_intervals(self) -> Self:
        for index, interval in enumerate(self.intervals):
            if len(interval) != 2 or interval[0] > interval[1]:
                raise Conflict(
                    f"{list(interval)} is not an interval. Write it as [lowest, highest]",
                    "intervals",
                    index,
                )
        return self


SAMPLERS: dict[str, type[Section]] = {
    "constant": ConstantParameters,
    "uniform": UniformParameters,
    "gaussian": GaussianParameters,
    "multirangeuniform": MultiRangeUniformParameters,
}


class Sampler(Section):
    """The distribution from which the simulator draws an environment parameter."""

    tolerates_unknown_keys = True
    variant = Variant("sampler_parameters", "sampler_type", SAMPLERS)

    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: (
        ConstantParameters | UniformParameters | GaussianParameters | MultiRangeUniformParameters
    )

    @field_validator("sampler_parameters", mode="before")
    @classmethod
    def _select_parameters(cls, given: Any, info: ValidationInfo) -> Section:
        if "sampler_type" not in info.data:
            return ConstantParameters()  # The type's own error is reported.
        return SAMPLERS[info.data["sampler_type"]].model_validate(given)


class CompletionCriteria(Section):
    """When a lesson ends, and the curriculum moves on to the next."""

    tolerates_unknown_keys = True

    behavior: Text
    measure: Literal["reward", "progress"] = "reward"
    min_lesson_length: Count = 0
    signal_smoothing: bool = True
    threshold: float = 0.0
    require_reset: bool = False

    @property
    def behavior_name(self) -> str:
        return self.behavior.partition(TEAM_SUFFIX)[0]

    @model_validator(mode="after")
    def _check_progress(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise Conflict(
                f"is {self.threshold:g}, but progress is the share of max_steps that has been "
                "trained. Give a value from 0 to 1, or use `measure: reward`",
                "threshold",
            )
        return self


class Lesson(Section):
    """One stage of a curriculum: the parameter's value, and when the stage ends."""

    value: Sampler
    name: str
    completion_criteria: CompletionCriteria | None = None


class EnvironmentParameter(Section):
    """A value that the scene reads. A plain number or sampler is a curriculum of one lesson."""

    curriculum: Annotated[tuple[Lesson, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_lessons_end(self) -> Self:
        for index, lesson in enumerate(self.curriculum[:-1]):
            if lesson.completion_criteria is None:
                raise Conflict(
                    f"lesson {lesson.name!r} would never end. Every lesson but the last needs "
                    "completion_criteria",
                    "curriculum",
                    index,
                    "completion_criteria",
                )
        return self
