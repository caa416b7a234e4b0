"""The names by which requests choose an adapter."""

from collections.abc import Collection

from optimum_tpu.errors import InvalidInputError

_MAX_QUOTED_CHARACTERS = 100


def check_adapter(name: str, loaded: Collection[str]) -> None:
    """Refuses a name that none of the loaded adapters has."""
    if name not in loaded:
        known = f"those that are loaded are {', '.join(loaded)}" if loaded else "none is loaded"
        raise InvalidInputError(f"there is no adapter named {name[:_MAX_QUOTED_CHARACTERS]!r}: {known}")
