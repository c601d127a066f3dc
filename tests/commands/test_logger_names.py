"""Programs filter by logger name, so a module that has moved logs where it was released."""

import importlib
import logging
import pkgutil

import pytest


@pytest.mark.parametrize(
    ("package", "released"),
    [
        ("simherd.checkpoints", "simherd.training."),
        ("simherd.cli.evaluation", "simherd.evaluation."),
    ],
)
def test_a_moved_package_logs_under_its_released_name(package, released):
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    values = [
        value for each in found for value in vars(importlib.import_module(each.name)).values()
    ]
    names = [value.name for value in values if isinstance(value, logging.Logger)]
    assert names
    released = (released, "simherd.evaluation.contenders")  # One module came from there.
    assert [name for name in names if not name.startswith(released)] == []
