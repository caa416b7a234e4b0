"""The errors that a user can act on. Each message names the cause and the way out, in one line."""


class OptimumTPUError(Exception):
    """The base of them all. The command line prints one as a line, without a traceback."""


class CheckpointError(OptimumTPUError, OSError):
    """The checkpoint cannot be found, fetched or read. An OSError, as in transformers."""


class UnsupportedError(OptimumTPUError, NotImplementedError):
    """The engine cannot run this model or option correctly."""


class InvalidInputError(OptimumTPUError, ValueError):
    """An option or a request is out of range."""


class DeviceError(OptimumTPUError, RuntimeError):
    """The devices cannot be opened, are too small, or failed."""


class ContextLengthError(InvalidInputError):
    """The prompt, or the prompt with its reply, is longer than allowed."""


def first_line(error: BaseException) -> str:
    """Returns the start of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]
