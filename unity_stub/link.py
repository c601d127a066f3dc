"""The gRPC client."""

import grpc

from simherd.unity.messages import communicator_pb2 as pb

_METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
_OPTIONS = [
    # The shared pool would hand a new Play the last one's connection, or its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
]


class LinkError(Exception):
    """A call failed."""

    def __init__(self, code: grpc.StatusCode, detail: str | None) -> None:
        name = code.name.title().replace("_", "")
        super().__init__(f'Status(StatusCode={name}, Detail="{detail}")')
        self.unavailable = code is grpc.StatusCode.UNAVAILABLE


class Link:
    """One connection to localhost, with gRPC's default limits and proxy rules, and no deadline."""

    def __init__(self, port: int) -> None:
        self._channel = grpc.insecure_channel(f"localhost:{port}", _OPTIONS)
        self._call: grpc.UnaryUnaryMultiCallable[bytes, pb.UnityMessage] = (
            self._channel.unary_unary(_METHOD, response_deserializer=pb.UnityMessage.FromString)
        )

    def exchange(self, request: bytes) -> pb.UnityMessage:
        """Send a serialized message and block until Python answers."""
        try:
            return self._call(request)
        except grpc.RpcError as error:
            raise LinkError(error.code(), error.details()) from None

    def close(self) -> None:
        self._channel.close()
