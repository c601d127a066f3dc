"""`export_onnx`, which takes a policy from any library out to Unity."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from simherd.errors import ExportError, SettingsError
from simherd.exporting.foreign_policy import TRIAL_ROWS, ForeignPolicy, ready_for_export
from simherd.exporting.modules import ModulePolicy
from simherd.exporting.routes import checked_model
from simherd.files import write_atomically
from simherd.unity.entity_layout import depends_on_layout
from simherd.unity_models.engines import check_package
from simherd.unity_models.metadata import finished_model

if TYPE_CHECKING:
    from simherd.exporting.sb3 import SB3Policy

_log = logging.getLogger(__name__)


def export_onnx(
    policy: Any,
    path: str | os.PathLike[str],
    spec: Any = None,
    *,
    package: str | None = None,
    memory_size: int = 0,
    greedy: bool = False,
) -> Path:
    """Writes a policy as an .onnx that Unity ML-Agents runs, and returns its path.

    Args:
        policy: A Stable-Baselines3 model, or a `torch.nn.Module`. It is left as it was.
        path: The file to write. Its folder is made if need be.
        spec: For a module, the `BehaviorSpec` or the vector environment that it trained in. For a
            Stable-Baselines3 model with no environment, its `VecEnv` or `VecNormalize`.
        package: The version of com.unity.ml-agents that is to run it. By default it is that of the
            build that the policy trained with, if known.
        memory_size: For a module that takes and returns a memory of [batch, memory_size].
        greedy: Whether the model takes the best discrete action always, as action values need.

    Raises:
        ExportError: If Unity would not run it as torch does, or if `path` cannot be written.
            Nothing is written then.
    """
    if not isinstance(path, str | os.PathLike):
        raise ExportError(
            f"The second argument is the file to write, not a {type(path).__name__}. For example: "
            'export_onnx(policy, "Walker.onnx", spec).'
        )
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise ExportError(f"Unity imports a model only from a file named *.onnx, not {path.name}.")
    if package is not None:
        try:
            check_package(package, "package")
        except SettingsError as error:
            raise ExportError(str(error)) from None
    wrapped = _wrapped(policy, spec, memory_size, greedy)
    layout, behavior = wrapped.layout, wrapped.spec
    package = package or (layout.package if layout else None)
    with ready_for_export(wrapped):
        _try_out(wrapped)
        model = checked_model(wrapped.add_to, wrapped.reference, package)
    if not package and any(depends_on_layout(each.shape) for each in behavior.observation_specs):
        _log.warning(
            "The model has a Buffer Sensor, and is for Unity package 3.0 or later. For 2.x, export "
            'it with package="2.0.1".'
        )
    origin = {"trainer_type": type(policy).__name__}
    content = finished_model(
        model,
        sensors=[(each.name, each.shape) for each in behavior.observation_specs],
        actions=behavior.action_spec,
        package=package,
        origin=origin | ({"behavior": layout.behavior} if layout and layout.behavior else {}),
    )
    try:
        if not path.parent.exists():  # For a file in its place, the write has the clearer error.
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror}. Give another path.") from error
    return path


def _try_out(policy: ForeignPolicy) -> None:
    try:
        policy.require_faithful_choices()
    except ExportError:
        raise
    except Exception as error:
        sensors = policy.spec.observation_specs
        shapes = ", ".join(str([TRIAL_ROWS, *each.shape]) for each in sensors)
        fix = (
            "Its weights and inputs are float32 here, as in Unity. Let it cast to no other float."
            if re.search("Double|Half|BFloat16", str(error), re.IGNORECASE)
            else f"It was given observations of {shapes}. Check that those are the sensors that "
            "it was trained with."
        )
        raise ExportError(f"The policy raised {type(error).__name__}: {error}\n{fix}") from error


def _wrapped(policy: Any, spec: Any, memory_size: int, greedy: bool) -> ModulePolicy | SB3Policy:
    homes = {each.__module__.partition(".")[0] for each in type(policy).__mro__}
    if "stable_baselines3" in homes and not isinstance(policy, nn.Module):
        from simherd.exporting.sb3 import SB3Policy

        if memory_size:
            raise ExportError("A Stable-Baselines3 model knows its own memory. Remove memory_size.")
        wrapped = SB3Policy(policy, spec)
        wrapped.is_greedy |= greedy
        return wrapped
    if "stable_baselines3" in homes and hasattr(policy, "predict"):
        raise ExportError("Pass the model itself, not its policy, which knows nothing of wrappers.")
    if not isinstance(policy, nn.Module):
        raise ExportError(
            "export_onnx takes a Stable-Baselines3 model or a torch.nn.Module, not a "
            f"{type(policy).__name__}. Load a saved one first. For a run, use `simherd export`."
        )
    if not isinstance(memory_size, int) or memory_size < 0:
        raise ExportError(f"memory_size must be a whole number of 0 or more, not {memory_size!r}.")
    return ModulePolicy(policy, spec, memory_size, greedy)
