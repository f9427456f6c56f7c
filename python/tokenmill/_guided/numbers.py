"""A schema's numbers, within what llguidance computes exactly.

It reads bounds and constants as doubles, and follows `multipleOf` with a state for each remainder,
in 32 bits.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

_EXACT = 2**53
_LARGEST = 9 * 10**18  # a double, and within 64 bits
_LARGEST_STEP = 100_000  # without its decimal point
_LARGEST_BOUNDED_STEP = 10_000  # Between two bounds, each state is searched for a way to the end.
_MOST_LISTED = 2048
_BOUNDS = {
    "minimum": ("minimum", 1),
    "exclusiveMinimum": ("minimum", 1),
    "maximum": ("maximum", -1),
    "exclusiveMaximum": ("maximum", -1),
}
BOUNDS = _BOUNDS.keys()


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def bound(keyword: str, value: Any) -> dict[str, Any]:
    """A large one moves inwards to a double."""
    if not is_number(value) or abs(value) < _EXACT:
        return {keyword: value}
    inclusive, inwards = _BOUNDS[keyword]
    if inwards * value >= _LARGEST:
        raise ValueError(f"it is beyond {_LARGEST:.0e}")
    if inwards * value < -_LARGEST:
        return {inclusive: -inwards * _LARGEST}
    near = float(value)
    if inwards * (int(near) - value) < (keyword != inclusive):
        near = math.nextafter(near, inwards * math.inf)
    return {inclusive: int(near)}


def check_constant(value: Any) -> None:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            check_constant(part)
    elif type(value) is int and abs(value) > _EXACT:
        raise ValueError(f"{str(value)[:40]} is beyond 2**53")


def multiples(schema: dict[str, Any]) -> dict[str, Any]:
    step = schema["multipleOf"]
    if not is_number(step) or step <= 0:
        raise ValueError("it must be a number above 0")
    exact = Fraction(str(step))
    digits, scale = _as_decimal(exact)
    limits = {
        side: [
            Fraction(schema[key]) for key in BOUNDS if side in key and is_number(schema.get(key))
        ]
        for side in ("inimum", "aximum")
    }
    bounded = all(limits.values())
    most = _LARGEST_BOUNDED_STEP if bounded else _LARGEST_STEP
    is_round = not bounded and exact in (10**6, 10**7, 10**8)
    if (digits <= most or is_round) and digits * scale * 10 < 2**32:
        return {"multipleOf": step}
    if bounded and exact.denominator == 1 and schema.get("type") in ("integer", "number"):
        low, high = max(limits["inimum"]), min(limits["aximum"])
        first, last = math.ceil(low / exact), math.floor(high / exact)
        if last - first < _MOST_LISTED and max(-low, high) <= _EXACT:
            return {"enum": [count * int(exact) for count in range(first, last + 1)]}
    raise ValueError(
        f"its digits may come to at most {most}, unless it is whole, and minimum and maximum leave "
        f"at most {_MOST_LISTED} multiples"
    )


def check_combined(steps: Iterable[float]) -> None:
    """For steps that may apply to one value, which llguidance joins in 32 bits."""
    exact = {Fraction(str(step)) for step in steps}
    scale = max((_as_decimal(step)[1] for step in exact), default=1)
    scaled = [int(step * scale) for step in exact]
    joined = math.lcm(*scaled)
    if len(exact) > 1 and (joined > 10 * _LARGEST_STEP or joined * max(*scaled, scale) >= 2**32):
        raise ValueError("the schema's multipleOf values are too large to be combined")


def _as_decimal(value: Fraction) -> tuple[int, int]:
    scale = 1
    while (value * scale).denominator > 1:
        scale *= 10
    return int(value * scale), scale
