"""The settings that a behavior really runs with."""

from __future__ import annotations

import logging

from simherd.errors import SettingsError
from simherd.files import EVENTS_FILE, append_event
from simherd.settings import BehaviorSettings, RunSettings
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.results import RunFolder

_log = logging.getLogger(__name__)


def configured(name: str, settings: RunSettings, folder: RunFolder) -> BehaviorSettings:
    try:
        own = settings.for_behavior(name)
    except SettingsError as error:
        if not folder.read_only:
            details = {"code": "bad-behavior", "message": str(error)}
            append_event(folder.log_dir / EVENTS_FILE, "REFUSED", details)
        raise SettingsError(f"{error} [bad-behavior]") from None
    if settings.entry_for(name) is None:
        _log.warning("Behavior %s is not in the config, so it gets the default settings.", name)
    return own


def for_inference(name: str, settings: BehaviorSettings, saved: Checkpoint) -> BehaviorSettings:
    """It plays the network that was trained, with or without its config, and needs no demos."""
    own = settings.network_settings.model_dump(mode="json")
    network = own | saved.network_settings | {"deterministic": own["deterministic"]}
    if network != own:
        _log.info("%s plays with the network_settings of its checkpoint.", name)
    length = (network["memory"] or {}).get("sequence_length", 1)
    return BehaviorSettings.model_validate(
        settings.model_dump(include={"summary_freq", "time_horizon", "max_steps"})
        | {
            "trainer_type": saved.trainer_type,
            "network_settings": network,
            "hyperparameters": {"batch_size": length},
        }
    )
