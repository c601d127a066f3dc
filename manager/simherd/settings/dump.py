"""Settings as the text of `configuration.yaml`."""

from __future__ import annotations

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from simherd.settings.run import RunSettings
from simherd.settings.scalars import is_safe_unquoted


class _Representer(RoundTripRepresenter):
    """Spells out `null`, where the default leaves the value empty."""


_Representer.add_representer(type(None), SafeRepresenter.represent_none)


def dump_yaml(settings: RunSettings) -> str:
    """ASCII text that `load_settings` reads back to equal settings."""
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.allow_unicode = False
    yaml.width = 1_000_000  # A folded path is hard to read and to search for.
    text = io.StringIO()
    yaml.dump(_quote_text(settings.to_dict()), text)
    return text.getvalue()


def _quote_text(value: Any) -> Any:
    """Quotes what a YAML 1.1 reader, or ours, would take for something else: `no`, `None`."""
    if isinstance(value, dict):
        return {_quote_text(key): _quote_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quote_text(item) for item in value]
    if isinstance(value, str) and not is_safe_unquoted(value):
        return DoubleQuotedScalarString(value)
    return value
