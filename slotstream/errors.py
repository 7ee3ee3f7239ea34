"""The one error that clients see, and that the gateway raises to end a request."""

import grpc


class SlotstreamError(Exception):
    """A call failed. `code` is its gRPC status, and the message names the cause."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> SlotstreamError:
    """Internal: the error for unreadable media, a bad option, or input past a limit."""
    return SlotstreamError(grpc.StatusCode.INVALID_ARGUMENT, message)
