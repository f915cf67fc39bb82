"""The string formats that can be enforced, each as a pattern for its usual spellings."""

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,6}"
_HOURS = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"(\d{{1,4}}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_ALNUM, _LDH = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
# Hyphens in both the third and the fourth place are kept for encoded names, such as xn--.
_LABEL = f"{_ALNUM}(({_LDH}{{0,2}}|{_LDH}({_ALNUM}{_LDH}|-{_ALNUM}){_LDH}{{0,58}}){_ALNUM})?"
_SEXTET = "[A-Za-z0-9+/]"
_ESCAPED = f"%{_HEX}{_HEX}"
_EMAIL_WORD = r"[\w+'%-]+"
_POINTER = "(/([^~/]|~[01])*)*"


def _uri(wide: str = "", relative: bool = False) -> str:
    """`wide` is the characters beyond ASCII that it may hold."""
    plain = rf"\w.~!$&'()*+,;={wide}"
    text, letter = f"([{plain}:@/?-]|{_ESCAPED})*", f"([{plain}:@-]|{_ESCAPED})"
    host = rf"//([\w.:-]+@)?[a-zA-Z0-9{wide}][\w.{wide}-]*(:\d{{1,5}})?([/?]{text})?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:({host}|///{text}|/?{letter}{text})"
    local = f"|{host}|/({letter}{text})?|([{plain}@-]|{_ESCAPED})+([/?]{text})?|(\\?{text})?"
    return f"({absolute}{local if relative else ''})(#{text})?"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


def _uuid(version: str = _HEX, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _regex() -> str:
    """The syntax that every dialect shares, with groups two deep."""
    escape = r"\\[dDwWsSnrt.*+?()\[\]{}|^$/\\-]"
    members = rf"\[\^?(a-[fz]|A-[FZ]|[01]-9|[\w .,:;@#%+*?!$/=()]|{escape})+-?\]"
    count = r"([*+?]\??|\{(\d\d?,?|[01],[1-9]\d?|2,[2-9]|\d,[1-9]\d\d?)\})?"
    atom = rf"[^\\^$*+?()\[\]{{}}|]|{escape}|{members}"
    text = rf"(({atom}){count}|[$|^]|\\b)*"
    for _ in range(2):
        text = rf"(({atom}|\((\?:)?{text}\)){count}|[$|^]|\\b)*"
    return text


_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": rf"{_EMAIL_WORD}(\.{_EMAIL_WORD})*@({_ALNUM}+[.-])*{_ALNUM}+\.[a-zA-Z][a-zA-Z]+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uri": _uri(),
    "uri-reference": _uri(relative=True),
    "iri": _uri(r"\xa0-\ud7ff"),
    "iri-reference": _uri(r"\xa0-\ud7ff", relative=True),
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|{_ESCAPED}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][1-9]?)(#|{_POINTER})",
    "regex": _regex(),
    "uuid": _uuid(variant=_HEX),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
}
_BODIES["idn-email"] = _BODIES["email"]
_BODIES["idn-hostname"] = _BODIES["host-name"] = _BODIES["hostname"]
_BODIES["ip-address"] = _BODIES["ipv4"]
# Pydantic's and OpenAPI's names.
_BODIES["ipvanyaddress"] = f"{_BODIES['ipv4']}|{_BODIES['ipv6']}"
_BODIES["base64"] = _BODIES["byte"] = (
    f"({_SEXTET}{{4}})*({_SEXTET}[AQgw]==|{_SEXTET}{{2}}[AEIMQUYcgkosw048]=)?"
)
FORMAT_PATTERNS = {name: f"^({body})$" for name, body in _BODIES.items()}
FORMAT_LENGTHS = dict.fromkeys(("hostname", "idn-hostname", "host-name"), 253)
# OpenAPI's sizes of integers.
FORMAT_BITS = {"int32": 32, "int64": 64}
