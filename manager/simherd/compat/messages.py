"""Rebuilds ML-Agents' generated protobuf modules, whose code current protobuf refuses to run."""

from __future__ import annotations

import ast


def regenerated(source: str) -> str | None:
    """Returns what protoc would write today for the same .proto, or None if it is that already."""
    module = ast.parse(source)
    keywords = (node for node in ast.walk(module) if isinstance(node, ast.keyword))
    descriptor = next((each.value for each in keywords if each.arg == "serialized_pb"), None)
    if not isinstance(descriptor, ast.Call):
        return None
    serialized = ast.literal_eval(descriptor.args[0]).encode("latin-1")
    dependencies = [
        ast.unparse(node)
        for node in module.body
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("mlagents_envs")
    ]
    return "\n".join(
        [
            *dependencies,
            "from google.protobuf import descriptor_pool as _pool",
            "from google.protobuf.internal import builder as _builder",
            f"DESCRIPTOR = _pool.Default().AddSerializedFile({serialized!r})",
            "_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())",
            "_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())",
        ]
    )
