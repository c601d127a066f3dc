"""What must hold before torch may open a checkpoint from someone else. Imports no torch."""

from __future__ import annotations

import pickletools
import re
import zipfile

from packaging.version import InvalidVersion, Version

from simherd.guarded_read import MIB

OLDEST_SAFE_TORCH = Version("2.10")
LARGEST_INDEX = 64 * MIB
_TENSORS_AND_DICTS = re.compile(
    r"collections OrderedDict|torch (\w+Storage|Size)|torch\._utils _rebuild_(tensor_v2|parameter)"
)


def unsafe_torch_reason(version: str) -> str | None:
    """Says why this torch must read no checkpoint, if so. Pre-releases of 2.10 may lack the fix."""
    try:
        if Version(version) >= OLDEST_SAFE_TORCH:
            return None
    except InvalidVersion:
        return None
    return (
        f"With torch {version}, a crafted checkpoint can corrupt memory and may run code "
        f"(CVE-2026-24747). That is fixed in torch {OLDEST_SAFE_TORCH}."
    )


def check_index(archive: zipfile.ZipFile) -> None:
    """Raises a `ValueError` unless the archive's pickle builds only tensors and dicts.

    `weights_only` allows more than that, and some of it can be huge.
    """
    indexes = [each for each in archive.infolist() if each.filename.lower().endswith("data.pkl")]
    if len(indexes) != 1 or indexes[0].file_size > LARGEST_INDEX:
        raise ValueError("it is an archive, but no checkpoint")
    for operation, name, _ in pickletools.genops(archive.read(indexes[0])):
        if operation.name == "GLOBAL" and not _TENSORS_AND_DICTS.fullmatch(str(name)):
            raise ValueError(f"it holds a {str(name).replace(' ', '.')}, which is no tensor")
