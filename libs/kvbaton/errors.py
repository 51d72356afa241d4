"""Errors that people are meant to read. Anything else that is raised is a bug."""

from grpc import StatusCode

from kvbaton.v1.job_pb2 import Failure

_STATUS_BY_NUMBER = {status.value[0]: status for status in StatusCode}


class RequestError(Exception):
    """Ends one request. Its gRPC status code also decides the HTTP status."""

    def __init__(self, status: StatusCode, message: str, *, param: str = "", code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param  # the request's field at fault
        self.code = code  # OpenAI's name for the error, such as "context_length_exceeded"

    def to_failure(self) -> Failure:
        return Failure(status=self.status.value[0], message=self.message, param=self.param, code=self.code)

    @staticmethod
    def from_failure(failure: Failure) -> "RequestError":
        return RequestError(_STATUS_BY_NUMBER[failure.status], failure.message, param=failure.param, code=failure.code)


class InvalidRequest(RequestError):
    """The request is at fault, and would fail again."""

    def __init__(self, message: str, *, param: str = "", code: str = "") -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message, param=param, code=code)


class Unavailable(RequestError):
    """No worker can serve the request now."""

    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.UNAVAILABLE, message)
