"""Formats of strings that llguidance lacks or reads too loosely: above all, pydantic's."""

import zoneinfo
from typing import Any

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    f"|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_EMAIL = rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@{_LABEL}(?:\.{_LABEL})+"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*(?::[1-9][0-9]{{0,3}}|:[1-5][0-9]{{4}})?"
_URI_LETTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_REGEX_ATOM = (
    r"(?:[^\\()\[\]{}*+?|^$]|\\[dDsSwW\\()\[\]{}*+?|^$./-]|\[\^?(?:a-z|A-Z|0-9|[\w. @])+\])"
)
_REGEX_REPEAT = r"(?:[*+?]|\{[0-9]{1,2}\}|\{[01],[1-9][0-9]?\})?"
_REGEX_PART = rf"{_REGEX_ATOM}{_REGEX_REPEAT}|\|"


def _any_of(*options: str) -> str:
    return f"(?:{'|'.join(options)})"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    some = f"{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return some if least or not most else f"(?:{some})?"


def _ipv4_network(bits: int) -> str:
    whole, rest = divmod(bits, 8)
    last = _any_of(*map(str, range(0, 256, 256 >> rest)))
    return r"\.".join(([_OCTET] * whole + [last, "0", "0", "0"])[:4]) + f"/{bits}"


def _base64(marks: str) -> str:
    digit = f"[A-Za-z0-9{marks}]"
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


_IPV6 = _any_of(_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)))
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_IPV4_NETWORK = _any_of(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _any_of(
    *(f"{_groups(n, n)}::/{_any_of(*map(str, range(16 * n, 129)))}" for n in range(8))
)

# Each matches only valid values. Those of a regex, a network, an address and a colour leave out
# some rarer spellings.
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "base64": _base64("+/"),
    "byte": _base64("+/"),
    "base64url": _base64("_-"),
    "ipvanyaddress": _any_of(_IPV4, _IPV6),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _any_of(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _any_of(_IPV4_NETWORK, _IPV6_NETWORK),
    "name-email": rf"{_EMAIL}|\w+(?: \w+)* <{_EMAIL}>",
    "multi-host-uri": rf"[a-z][a-z0-9+.-]*://(?:\w+(?::\w+)?@)?{_HOST}(?:,{_HOST})*"
    f"(?:/{_URI_LETTER}*)?",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "color": f"#(?:{_HEX}{{3}}){{1,2}}|black|white|gray|red|green|blue|yellow|orange|purple",
    "regex": rf"\^?(?:{_REGEX_PART}|\((?:\?:)?(?:{_REGEX_PART})*\){_REGEX_REPEAT})*\$?",
}
# These say what a string is for, and any string will do.
_UNRESTRICTED = {"path", "file-path", "directory-path", "binary", "password"}


def keywords_for(name: str) -> dict[str, Any]:
    """What stands in for `"format": name`. llguidance enforces the remaining ones, or refuses."""
    if name in _PATTERNS:
        return {"pattern": f"^(?:{_PATTERNS[name]})$"}
    if name == "duration":  # Longer numbers would not fit a timedelta.
        return {"format": name, "pattern": "^(?:[A-Z]+[0-9]{1,6})*[A-Z]*$"}
    if name == "zoneinfo":
        zones = (zone.replace("+", r"\+") for zone in sorted(zoneinfo.available_timezones()))
        return {"pattern": f"^{_any_of(*zones)}$"}
    return {} if name in _UNRESTRICTED else {"format": name}
