"""`simherd check MODEL.onnx`: whether Unity would run a model rightly, and with this build."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from mlagents_envs.base_env import BehaviorSpec

from simherd.cli.doctor_checks.check import Check
from simherd.cli.doctor_checks.random_play import random_steps
from simherd.errors import SettingsError
from simherd.guarded_read import LARGEST_MODEL, UnreadableFile, reading
from simherd.settings import RunSettings
from simherd.specs import split_behavior_key
from simherd.training.simulators import launch_simulators
from simherd.unity.entity_layout import describe_layout, expects_scrambled, scrambles_entities
from simherd.unity_models.contract import interface_breaches, output_breaches
from simherd.unity_models.engine_rules import Objection, form_objections, operator_objections
from simherd.unity_models.engines import BARRACUDA, ENGINES, Engine, describe_engines, engine_of
from simherd.unity_models.model import Model
from simherd.unity_models.probe import Probe, opset_of

_MOST_STEPS = 300
"""A behavior's agents may appear only after a while."""
_EXPORT_IT = "Write it with simherd.export_onnx(policy, path), or with `simherd export` for a run."


def check_model(
    path: Path, settings: RunSettings, package: str | None, behavior: str | None
) -> Iterator[Check]:
    model, has_side_file = _read(path)
    breaches = [*interface_breaches(model)]
    objections = [*operator_objections(model)]
    if has_side_file:
        fix = "Export it as one file, with external_data=False."
        objections.append(Objection(BARRACUDA, "fails", "its weights in a second file", fix))
    try:
        probe = Probe(model)
        objections += form_objections(probe)
        breaches += [] if breaches else output_breaches(model, probe)
        failure = None
    except Exception as error:  # onnxruntime's errors have no common base.
        failure = f"It does not run with 2 and with 5 agents: {error!s:.300}"
    for breach in breaches:
        fix = breach.instead or _EXPORT_IT
        yield Check("contract", "problem" if breach.is_fatal else "warning", breach.what, fix)
    is_broken = any(breach.is_fatal for breach in breaches)
    if failure and not is_broken:
        yield Check("contract", "problem", failure, _EXPORT_IT)
    elif not is_broken:
        yield Check("contract", "ok", "its inputs and outputs are those that ML-Agents needs")
        if settings.env_settings.env_path is not None:
            runner = Model(model.SerializeToString(), str(path), deterministic=False)
            specs, of_build = _meet_build(settings, runner, behavior)
            yield _fit_to_build(runner, specs, behavior)
            package = package or of_build
    package = package or {each.key: each.value for each in model.metadata_props}.get("package")
    engine = engine_of(package)
    yield from _engine_checks(objections, engine, opset_of(model), is_probed=not failure)
    if (is_scrambled := expects_scrambled(model)) is not None:
        yield _layout_check(is_scrambled, package if engine else None)


def _read(path: Path) -> tuple[onnx.ModelProto, bool]:
    """Also returns whether its weights lie in other files."""
    try:
        with reading(path, LARGEST_MODEL) as file:
            model = onnx.load_model_from_string(file.read())
            if not model.graph.node:
                raise UnreadableFile("it holds no graph")
            beside = [each for each in model.graph.initializer if each.external_data]
            onnx.load_external_data_for_model(model, str(path.parent))
    except (FileNotFoundError, UnreadableFile) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(
            f"Cannot read the model {path}: {reason}. Copy it again, or export it anew."
        ) from error
    return model, bool(beside)


def _engine_checks(
    objections: list[Objection], engine: Engine | None, opset: int, is_probed: bool
) -> Iterator[Check]:
    """With no package known, a fault is a problem only if no engine is left that runs the model."""
    engines = {engine} if engine else set(ENGINES)
    by_form: dict[tuple[str, str], list[Objection]] = {}
    for each in objections:
        if affected := engines.intersection(each.engines):
            by_form.setdefault((each.form, each.effect), []).append(each._replace(engines=affected))
    firsts = [same[0] for same in by_form.values()]
    working = engines.difference(*(each.engines for each in firsts if each.effect != "untested"))
    for first, *others in by_form.values():
        is_problem = first.effect != "untested" and not working
        detail = first.describe(describe_engines(first.engines))
        detail += f" So do {len(others)} more." * bool(others)
        data = {"effect": first.effect, "engines": sorted(each.name for each in first.engines)}
        yield Check("engines", "problem" if is_problem else "warning", detail, first.instead, data)
    if is_probed and (sure := engines.difference(*(each.engines for each in firsts))):
        detail = f"opset {opset}, and only forms that were seen to work in {describe_engines(sure)}"
        yield Check("engines", "ok", detail, data={"engines": sorted(each.name for each in sure)})


def _layout_check(is_scrambled: bool, package: str | None) -> Check:
    check = Check("sensors", "ok", f"its Buffer Sensor is for {describe_layout(is_scrambled)}")
    if package is None:
        return dataclasses.replace(check, status="note", fix="Give --package to have that checked.")
    if is_scrambled == scrambles_entities(package):
        return check
    detail = f"{check.detail}, so it plays at chance with package {package}"
    return Check("sensors", "problem", detail, "Export it again for that package.")


def _meet_build(
    settings: RunSettings, model: Model, behavior: str | None
) -> tuple[Mapping[str, BehaviorSpec], str | None]:
    """Plays until the behavior shows, and returns all behaviors so far, and the Unity package."""
    with launch_simulators(settings, seed=0, count=1, keeps_stats=False).herd as herd:
        for _, event in zip(range(_MOST_STEPS), random_steps(herd), strict=False):
            if _fit_to_build(model, event.specs, behavior).status == "ok":
                break
        return dict(herd.specs), herd.versions.get("package")


def _fit_to_build(model: Model, specs: Mapping[str, BehaviorSpec], behavior: str | None) -> Check:
    by_name = {split_behavior_key(key)[0]: spec for key, spec in specs.items()}
    differences = {
        name: model.difference_from(spec)
        for name, spec in by_name.items()
        if behavior in (None, name)
    }
    if fitting := [name for name, difference in differences.items() if not difference]:
        return Check("build", "ok", f"it fits behavior {', '.join(fitting)}")
    if not differences:
        detail = f"the build has shown {', '.join(by_name) or 'no behavior'}, but not {behavior}"
        return Check("build", "problem", detail, "Check --behavior and --env.")
    lines = [f"it does not fit behavior {name}: {each}" for name, each in differences.items()]
    fix = "Use the build that it was trained with, or train it anew."
    return Check("build", "problem", "\n".join(lines), fix)
