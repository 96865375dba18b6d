"""Numbers with an exponent, within bounds. llguidance allows none there, so 2.5e-05 would end as 2.5."""

from functools import lru_cache

_EXPONENTS = range(-99, 100)


def _exponent(power: int) -> str:
    return f"{'-' if power < 0 else '[+]?'}0?{abs(power)}"


@lru_cache(maxsize=256)
def with_an_exponent(low: float, high: float) -> str:
    """A regular expression for those that lie between the two, as far as their first digit shows that."""
    choices = []
    for sign, least, most in (("", low, high), ("-", -high, -low)):
        exponents: dict[str, list[str]] = {}  # by the first digits that may go with them
        for power in _EXPONENTS:
            fitting = (digit for digit in range(1, 10) if least < float(f"{digit}e{power}"))
            digits = "".join(str(digit) for digit in fitting if float(f"{digit + 1}e{power}") < most)
            if digits:
                exponents.setdefault(digits, []).append(_exponent(power))
        choices += [
            rf"{sign}[{digits}](\.[0-9]+)?[eE]({'|'.join(each)})" for digits, each in exponents.items()
        ]
    return "|".join(choices)
