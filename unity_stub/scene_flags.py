"""The flags that choose and shape a scene, which the player and the recorder share."""

import argparse
from dataclasses import fields
from typing import NamedTuple

from unity_stub.scenes import SCENES, Scene
from unity_stub.scenes.load import Load, Shape
from unity_stub.versions import Release


class ConfiguredScene(NamedTuple):
    """A scene as the flags shape it, and the name on the wire of each of its behaviors."""

    scene: type[Scene]
    names: dict[str, str]


def add_scene_flags(parser: argparse.ArgumentParser) -> None:
    """Add what `read_scene_flags` reads."""
    add = parser.add_argument
    add("--agents", type=positive_int, metavar="N", help="agents per area")
    add("--behavior-name", action="append", default=[], metavar="NAME", help="rename, in order")
    add = parser.add_argument_group("the shape of the scene load").add_argument
    add("--observations", type=_count, metavar="N", help="floats; default 8")
    add("--continuous", type=_count, metavar="N", help="default 2, or 0 with --branches")
    add("--branches", type=_branches, metavar="N,N", help="sizes of the discrete branches")
    add("--camera", type=_camera, metavar="WIDTHxHEIGHT", help="add an RGB PNG")
    add("--group-size", type=positive_int, metavar="N", help="default: no groups")
    add("--episode-length", type=positive_int, metavar="N", help="decisions; default 200")
    add("--new-ids", action="store_true", default=None, help="respawn after every episode")
    add("--teams", type=positive_int, metavar="N", help="teams of each behavior; default 1")


def read_scene_flags(name: str, flags: argparse.Namespace, release: Release) -> ConfiguredScene:
    """Apply the flags to the scene `name`, or raise ValueError if they do not fit it."""
    given = flags.behavior_name
    scene = _shaped(name, flags).for_names(len(given))

    names = list(dict.fromkeys(behavior.name for behavior in scene.behaviors))
    new_names = [*given, *names[len(given) :]]
    if len(new_names) != len(names) or len(set(new_names)) != len(names):
        raise ValueError(f"--behavior-name takes one distinct name for each of: {', '.join(names)}")
    if flags.agents and flags.agents % scene.agents_per_game:
        raise ValueError(f"--agents must be a multiple of {scene.agents_per_game} in scene {name}")
    if not release.has_action_spec and any(behavior.is_hybrid for behavior in scene.behaviors):
        raise ValueError(f"scene {name} has hybrid actions, which need communicator 1.3 or later")
    return ConfiguredScene(scene, dict(zip(names, new_names, strict=True)))


def _shaped(name: str, flags: argparse.Namespace) -> type[Scene]:
    values = {field.name: getattr(flags, field.name) for field in fields(Shape)}
    given = {key: value for key, value in values.items() if value is not None}
    if SCENES[name] is not Load:
        if given:
            spelled = ", ".join("--" + key.replace("_", "-") for key in given)
            raise ValueError(f"only scene load takes {spelled}; this is scene {name}")
        return SCENES[name]
    if "branches" in given:
        given.setdefault("continuous", 0)
    shape = Shape(**given)
    if not (shape.observations or shape.camera):
        raise ValueError("--observations 0 leaves nothing to observe; add --camera")
    if not (shape.continuous or shape.branches):
        raise ValueError("--continuous 0 leaves no actions; add --branches")
    return Load.shaped(shape)


def positive_int(text: str) -> int:
    """An argparse type for counts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _branches(text: str) -> tuple[int, ...]:
    return tuple(map(positive_int, text.split(",")))


def _camera(text: str) -> tuple[int, int]:
    width, separator, height = text.partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 84x84")
    return positive_int(width), positive_int(height)
