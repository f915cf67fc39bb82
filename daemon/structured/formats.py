"""The string formats that can be enforced, each as a pattern for its usual spellings."""

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,6}"
_HOURS = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"(\d{{1,4}}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_SEXTET = "[A-Za-z0-9+/]"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})*"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


def _uuid(version: str = _HEX, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": r"[\w+-]+(\.[\w+-]+)*@([a-zA-Z0-9]+[.-])*[a-zA-Z0-9]+\.[a-zA-Z][a-zA-Z]+",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,5}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uri": rf"[a-z][a-z0-9]*://[a-zA-Z0-9][a-zA-Z0-9.-]*(:\d{{1,5}})?([/?]{_URI_TEXT})?(#{_URI_TEXT})?",
    "uuid": _uuid(variant=_HEX),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
}
# Pydantic's and OpenAPI's names.
_BODIES["ipvanyaddress"] = f"{_BODIES['ipv4']}|{_BODIES['ipv6']}"
_BODIES["base64"] = _BODIES["byte"] = (
    f"({_SEXTET}{{4}})*({_SEXTET}[AQgw]==|{_SEXTET}{{2}}[AEIMQUYcgkosw048]=)?"
)
FORMAT_PATTERNS = {name: f"^({body})$" for name, body in _BODIES.items()}

# These say what a string is for, and every string fits them.
DESCRIPTIVE_FORMATS = frozenset({"password", "binary", "path", "file-path", "directory-path"})
