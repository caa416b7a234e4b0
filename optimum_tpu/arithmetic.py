"""Whole-number arithmetic under its usual names. It works on arrays of integers too."""

from typing import Any, TypeVar

Whole = TypeVar("Whole", bound=Any)


def ceil_div(dividend: Whole, divisor: int) -> Whole:
    return -(-dividend // divisor)


def round_up(value: Whole, multiple: int) -> Whole:
    return ceil_div(value, multiple) * multiple


def round_down(value: Whole, multiple: int) -> Whole:
    return value // multiple * multiple


def next_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
