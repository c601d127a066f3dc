"""Ray's token authentication: a token for a local Ray, and a cluster's refusals put into words.

Ray's own message is the same for several mistakes. Older releases give none: they abort, or retry
for 20 s and raise an empty error. So the head is asked before Ray is. No message has the token.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import grpc
import ray

from simherd.cluster import ray_patches
from simherd.diagnosis.evidence import KnownFailure

SET_UP_ADVICE = (
    "Every machine needs the same RAY_AUTH_MODE, and with `token` the same token. "
    "`ray get-auth-token --generate` on the head makes ~/.ray/auth_token; copy that to the others."
)
_TOKEN_VARIABLE, _PATH_VARIABLE = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"
_HEAD_METHOD = "/ray.rpc.NodeInfoGcsService/GetClusterId"
_NODE_METHOD = "/ray.rpc.NodeManagerService/GetSystemConfig"
_ANSWER_S = 5.0
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0)]


class TokenSource(NamedTuple):
    """The place from which Ray takes this machine's token."""

    place: str
    token: bytes = b""
    problem: str = ""
    """Why there is no token in it."""


def find_token() -> TokenSource:
    """Looks where Ray does, in the same order."""
    if variable := os.environ.get(_TOKEN_VARIABLE):
        place, token = f"the variable {_TOKEN_VARIABLE}", os.fsencode(variable).strip()
    else:
        given = os.environ.get(_PATH_VARIABLE)
        path = Path(given or os.path.expanduser("~/.ray/auth_token"))
        place = f"{path} ({_PATH_VARIABLE})" if given else str(path)
        try:
            token = path.read_bytes().strip()
        except OSError as error:
            return TokenSource(place, problem=f"cannot be read ({error.strerror})")
    if not token:
        return TokenSource(place, problem="is empty")
    if not (token.isascii() and token.decode().isprintable()):
        return TokenSource(place, problem="is not one line of plain ASCII text")
    return TokenSource(place, token)


@contextlib.contextmanager
def local_token() -> Iterator[None]:
    """Lends a local Ray a token if the user has none. Ray would write one to the home folder."""
    if not ray_patches.sends_token() or find_token().token:
        yield
        return
    try:
        with ray_patches.replaced(os.environ, _TOKEN_VARIABLE, secrets.token_hex(32)):
            yield
    finally:
        if not ray.is_initialized():  # A Ray that is still running aborts without its token.
            ray_patches.forget_token()


def hide_token_from_children() -> None:
    """Removes the token from a collector's environment, which a simulator may write to its log."""
    if not _kubernetes_gives_tokens():
        os.environ.pop(_TOKEN_VARIABLE, None)


def check_head(address: str) -> None:
    """Raises if this machine and the head disagree. Of a head that speaks TLS it learns nothing."""
    if _kubernetes_gives_tokens():
        return
    head, sends_token = f"The Ray head at {address}", ray_patches.sends_token()
    without_token = _ask_head(address)
    if without_token is grpc.StatusCode.OK and sends_token:
        raise KnownFailure(
            "ray-unreachable",
            f"{head} has token authentication turned off, but simherd runs with it turned on.",
            "Set RAY_AUTH_MODE=disabled for simherd too, or start the cluster again with "
            f"RAY_AUTH_MODE=token. {SET_UP_ADVICE}",
        )
    if without_token is not grpc.StatusCode.UNAUTHENTICATED:
        return
    if not sends_token:
        raise KnownFailure(
            "ray-unreachable",
            f"{head} requires a token, but simherd runs with token authentication turned off.",
            f"Set RAY_AUTH_MODE=token for simherd. {SET_UP_ADVICE}",
        )
    source = find_token()
    fix = (
        f"Put the token with which the head was started into {source.place}. On the head, "
        "`ray get-auth-token` prints it for the user who ran `ray start`."
    )
    if not source.token:
        summary = f"{head} requires a token, but there is none: {source.place} {source.problem}."
        raise KnownFailure("ray-unreachable", summary, fix)
    if _ask_head(address, source.token) is grpc.StatusCode.UNAUTHENTICATED:
        raise KnownFailure("ray-unreachable", f"{head} refuses the token in {source.place}.", fix)


def check_nodes() -> None:
    """Raises if a node requires a token and the head does not, which older releases allow."""
    if ray_patches.sends_token():
        return
    with contextlib.ExitStack() as stack:
        calls = []
        for node in (node for node in ray.nodes() if node["Alive"]):
            host, port = node["NodeManagerAddress"], node["NodeManagerPort"]
            target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            call = stack.enter_context(_calling(target, _NODE_METHOD))
            calls.append((f"{node['NodeManagerHostname']} ({host})", call))
        for name, call in calls:
            if call.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise KnownFailure(
                    "node-unfit",
                    f"Node {name} requires a token, but the head has token authentication "
                    "turned off.",
                    f"Start that node again with the head's RAY_AUTH_MODE. {SET_UP_ADVICE}",
                )


def _ask_head(address: str, token: bytes = b"") -> grpc.StatusCode:
    with _calling(address, _HEAD_METHOD, token) as call:
        return call.code()


@contextlib.contextmanager
def _calling(address: str, method: str, token: bytes = b"") -> Iterator[grpc.Call]:
    """Starts a call with an empty request, of which only the status is of interest."""
    metadata = (("authorization", f"Bearer {token.decode()}"),) if token else ()
    with grpc.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
        stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        yield stub.future(b"", _ANSWER_S, metadata)


def _kubernetes_gives_tokens() -> bool:
    """Those tokens come from elsewhere, and Ray reads them again as they expire."""
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "k8s" or (
        os.environ.get("RAY_ENABLE_K8S_TOKEN_AUTH", "").lower() in ("1", "true")
    )
