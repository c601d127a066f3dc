"""Runs all checks, in an order in which a broken library cannot crash the doctor."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

from simherd.cli.doctor_checks import libraries
from simherd.cli.doctor_checks.check import Check
from simherd.errors import SettingsError

if TYPE_CHECKING:
    from simherd.settings import LoadedSettings, RunSettings


def examine(load: Callable[[], LoadedSettings], has_config: bool) -> Iterator[Check]:
    versions = libraries.check_versions()
    yield versions
    yield libraries.check_cpu()
    computation = list(libraries.check_computation())
    yield from computation
    if versions.status == "problem":
        return  # The remaining checks import those packages.

    from simherd.cli.doctor_checks.machine import check_machine

    logged = _LogAsChecks()
    logger = logging.getLogger("simherd")
    handlers, logger.handlers = logger.handlers, [logged]
    try:
        settings = yield from _check_settings(load, has_config)
        yield from logged.take("config")
        yield from check_machine(settings)
        works = computation[-1].status != "problem"
        if works:
            yield libraries.check_device(settings.torch_settings.device)
        if settings.env_settings.env_path is None:
            return
        if not works:
            yield Check("build", "warning", "not launched, as the numeric libraries do not work")
            return
        from simherd.cli.doctor_checks.build import check_build

        checks = list(check_build(settings))
        yield from logged.take("simulator")
        yield from checks
    finally:
        logger.handlers = handlers


def _check_settings(
    load: Callable[[], LoadedSettings], has_config: bool
) -> Generator[Check, None, RunSettings]:
    from simherd.settings import RunSettings
    from simherd.training.settings_checks import check_supported

    settings = unread = RunSettings()
    try:
        loaded = load()
        settings = loaded.settings
        yield from (Check("config", "warning", warning) for warning in loaded.warnings)
        check_supported(settings)
    except SettingsError as error:
        skipped = (
            "\nNo build is launched until the settings can be read." if settings is unread else ""
        )
        yield Check("config", "problem", f"{error}{skipped}")
    else:
        if has_config:
            yield Check("config", "ok", f"behaviors: {', '.join(settings.behaviors) or 'any'}")
    return settings


class _LogAsChecks(logging.Handler):
    """Turns what the product would print into checks."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append(record)

    def take(self, name: str) -> list[Check]:
        records, self._records = self._records, []
        return [
            Check(
                name, "ok" if record.levelno < logging.WARNING else "warning", record.getMessage()
            )
            for record in records
        ]
