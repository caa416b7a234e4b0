"""Sorts the Hub's failures into outages and absences, retries the former, and explains any in one line."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar

from huggingface_hub import errors

from optimum_tpu.errors import CheckpointError, OptimumTPUError

_RETRY_SECONDS = (1, 4)
_Result = TypeVar("_Result")


def _is_outage(error: BaseException) -> bool:
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    status = error.response.status_code
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _underlying(error: BaseException) -> BaseException:
    """Returns the real failure. huggingface_hub reports most failed downloads as a file that the cache lacks."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def is_absence(error: BaseException) -> bool:
    """Returns whether the answer was that there is no such file. A mirror's 404 may lack the Hub's code for that."""
    error = _underlying(error)
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND


def retried(request: Callable[[], _Result]) -> _Result:
    """Retries what huggingface_hub does not: a 5xx for a file's content and, in older releases, a listing."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if not _is_outage(error):
                raise
        time.sleep(seconds)
    return request()


def cause_of(error: BaseException) -> str:
    """Says in one line why a request failed."""
    error = _underlying(error)
    if isinstance(error, errors.HfHubHTTPError) and _is_outage(error):
        return f"the Hub answered {error.response.status_code} {error.response.reason_phrase}"
    return " ".join(str(error).split())[:400]


def _explain(model_id: str, what: str, error: BaseException) -> str:
    """Returns the message for a failure to load `what`, with the way out where the cause is a known one."""
    cause: BaseException | None = error
    while cause:  # transformers wraps the Hub's errors in its own
        if isinstance(cause, errors.GatedRepoError):
            page = f"https://huggingface.co/{model_id}"
            if cause.response.status_code == HTTPStatus.UNAUTHORIZED:
                return (
                    f"{model_id} is gated and no valid token was sent: set HF_TOKEN, and accept the licence at {page}"
                )
            return f"{model_id} is gated and your account has no access yet: accept the licence at {page}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{model_id} has no such revision"
        if isinstance(cause, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            return f"{model_id} is neither a folder nor a model on the Hub: check the name, or set HF_TOKEN"
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return f"{model_id} ships code of its own: read it, then pass trust_remote_code=True (--trust-remote-code)"
    return f"cannot load the {what} of {model_id}: {cause_of(error)}"


@contextmanager
def explained(model_id: str, what: str) -> Iterator[None]:
    """Turns another library's error into a `CheckpointError`."""
    try:
        yield
    except OptimumTPUError:
        raise
    except Exception as error:
        raise CheckpointError(_explain(model_id, what, error)) from error
