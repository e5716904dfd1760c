"""The refusals that a server must tell apart from faults of its own."""

from collections.abc import Iterator
from contextlib import contextmanager


class BadRequest(ValueError):
    """The rows, the actions or the ids are at fault, so sending them again cannot help."""


class Conflict(BadRequest):
    """An id that was used for another request."""


@contextmanager
def blaming_request() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadRequest(*error.args).with_traceback(error.__traceback__) from error.__cause__
