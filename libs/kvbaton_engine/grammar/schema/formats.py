"""The values of `format` that we enforce, as regexes for the whole string.

The engines have their own, but those allow 31 February, a 61st second and the like. Each of ours allows only what both
its standard and the common validators (jsonschema, pydantic and zod) take, and so leaves out some rare spellings.
"""

_HEX = "[0-9a-fA-F]"
_ALNUM = "[0-9a-zA-Z]"

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9][0-9]{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"


def _units(*units: str) -> str:
    """RFC 3339 lets a duration start at any unit, but skip none after it."""
    runs = [units[-1]]
    for unit in reversed(units[:-1]):
        runs.append(f"{unit}({runs[-1]})?")
    return f"({'|'.join(runs)})"


# With more digits, a duration could overflow Python's timedelta.
_DAYS = _units("[0-9]{1,5}Y", "[0-9]{1,5}M", "[0-9]{1,7}D")
_HOURS = _units("[0-9]{1,5}H", "[0-9]{1,7}M", "[0-9]{1,9}S")
_DURATION = f"P({_DAYS}(T{_HOURS})?|T{_HOURS}|[0-9]{{1,5}}W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_HEXTET = f"{_HEX}{{1,4}}"


def _hextets(least: int, most: int) -> str:
    if not most:
        return ""
    return f"({_HEXTET}(:{_HEXTET}){{{max(least - 1, 0)},{most - 1}}})" + ("" if least else "?")


def _one_of(numbers: range) -> str:
    return f"({'|'.join(map(str, numbers))})"


def _ipv4_network(bits: int) -> str:
    """The bits past the prefix are zero."""
    whole, part = divmod(bits, 8)
    octets = [_OCTET] * whole + [_one_of(range(0, 256, 256 >> part))] + ["0"] * 3
    return r"\.".join(octets[:4]) + f"/{bits}"


_IPV6 = "(" + "|".join([_hextets(8, 8), *(f"{_hextets(n, n)}::{_hextets(0, 7 - n)}" for n in range(8))]) + ")"
_IPV4_INTERFACE = f"{_IPV4}/{_one_of(range(33))}"
_IPV6_INTERFACE = f"{_IPV6}/{_one_of(range(129))}"
_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([*(f"{_hextets(n, n)}::/{_one_of(range(16 * n, 129))}" for n in range(8)), f"{_IPV6}/128"])

_LABEL = f"{_ALNUM}(-?{_ALNUM}){{0,31}}"  # within 63 characters, and never with the "--" that marks Punycode
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_ATOM = "[0-9a-zA-Z!#$%&'*+/=?^_`{|}~-]+"
_MAILBOX = rf"(?=[^@]{{1,64}}@){_ATOM}(\.{_ATOM})*@(?=.{{1,189}}$)({_LABEL}\.)+[a-zA-Z]{{2,24}}"


def _uri_char(more: str) -> str:
    return f"([0-9a-zA-Z._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


# Browsers read a host whose last label starts with a digit as an IPv4 address.
_HOST = rf"(({_ALNUM}[0-9a-zA-Z_-]*\.)*[a-zA-Z][0-9a-zA-Z_-]*|{_IPV4}|\[{_IPV6}\])"
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_AUTHORITY = f"//({_uri_char(':')}+@)?{_HOST}(:{_PORT})?"
_PATH = f"(/{_uri_char(':@/')}*)?"
_QUERY = rf"(\?{_uri_char(':@/?')}*)?(#{_uri_char(':@/?')}*)?"
_SCHEME = "[a-z][a-z0-9+.-]*:"
_URI = (
    f"((?!file:){_SCHEME}{_AUTHORITY}{_PATH}"
    f"|(?!(https?|wss?|ftp):){_SCHEME}(///|{_uri_char(':@')}){_uri_char(':@/')}*){_QUERY}"
)
_URI_REFERENCE = f"{_URI}|({_AUTHORITY}{_PATH}|/({_uri_char(':@')}+{_PATH})?|{_uri_char('@')}+{_PATH})?{_QUERY}"
_POINTER = "(/([^~/]|~[01])*)*"
_VARIABLE = r"\w+(:[1-9][0-9]{0,2}|\*)?"
_URI_TEMPLATE = rf"([0-9a-zA-Z._~!$&()*+,;=:@/?#-]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"


def _regex(depth: int) -> str:
    """The syntax that Python, JavaScript and Rust share, with groups nested up to `depth`."""
    escape = r"\\[dDsSwWnrt\\.^$|?*+()\[\]{}/]"
    members = rf"\[\^?([^\\\[\]^&~|-]|{escape}|a-[b-z]|A-[B-Z]|0-[1-9]|1-[2-9])+-?\]"
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    count = r"([?*+]|\{([0-9]{1,2},?|[01],[1-9]|[0-9],[1-9][0-9]|2,[2-9]|3,[3-9]|4,[4-9])\})\??"
    return rf"(([^\\^$|?*+()\[\]{{}}]|{escape}|{members}{group})({count})?|[$^|]|\\b)*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(more: str) -> str:
    char = f"[0-9a-zA-Z{more}]"
    return f"({char}{{4}})*({char}[AQgw]==|{char}{{2}}[AEIMQUYcgkosw048]=)?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _MAILBOX,
    "idn-email": _MAILBOX,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": _URI_TEMPLATE,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": _regex(2),
    "uuid": _uuid(),
    # The rest are not in the standard. pydantic or zod writes them.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "name-email": rf"(?=.{{1,254}}$)\w+( \w+)* <{_MAILBOX.replace('189}$', '189}>')}>|{_MAILBOX}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "cidrv4": _IPV4_INTERFACE,
    "cidrv6": _IPV6_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
}
