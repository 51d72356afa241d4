import datetime as dt
import re
from itertools import product

import pytest

from kvbaton_engine.grammar.schema.formats import FORMATS
from support.validation import schema_errors

# Values that people write, and near misses.
EXAMPLES = {
    "date": (["2024-02-29", "2000-02-29", "0001-12-31"], ["2021-02-29", "1900-02-29", "2024-02-31", "0000-01-01"]),
    "time": (["23:59:59Z", "08:00:00.25+05:30"], ["23:59:60Z", "24:00:00Z", "08:00:00"]),
    "date-time": (["2024-04-30T10:00:00-08:00"], ["2024-04-31T10:00:00Z", "2023-02-29T10:00:00Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT90M", "P2W"], ["P", "PT", "P1H", "P1W2D"]),
    "email": (["a.b+c@mail.example-1.org"], ["a@b", "a..b@c.org", "a@-b.org", "a" * 65 + "@b.org"]),
    "hostname": (["localhost", "a-1.example.com"], ["a-.com", "a" * 64, "a." * 127 + "a"]),
    "ipv4": (["10.0.255.1"], ["10.0.256.1", "10.0.01.1"]),
    "ipv6": (["::", "::1", "2001:db8::8a2e:370", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8"]),
    "ipv4network": (["10.128.0.0/9", "0.0.0.0/0", "1.2.3.4/32"], ["10.128.0.0/8", "1.2.3.4/33"]),
    "uri": (
        ["https://u:p@example.com:8080/a%20b?q=1#top", "http://[::1]/", "mailto:a@b.org", "file:///a", "s3://b/k"],
        ["example.com", "http://", "http://a:65536", "http://a/%zz", "http://1.2.3.456"],
    ),
    "uri-reference": (["", "../a?b", "/a/b", "#top", "https://a.org"], ["a b", ":a"]),
    "uri-template": (["https://a.org/{id}{?q,page}"], ["/{id"]),
    "json-pointer": (["", "/a/~0/0"], ["a", "/~2"]),
    "regex": ([r"^(?:[a-z0-9_-]+\.)*\d{2,4}$"], ["(a", "*a", "[z-a]", "a{3,1}"]),
    "base64": (["", "YQ==", "YWI=", "YWJj"], ["YQ", "YR=="]),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_format_allows_real_values_only(spelled, name):
    compiled, (good, bad) = spelled.compile({"format": name}), EXAMPLES[name]
    assert [text for text in good + bad if spelled.accepts(compiled, '"' + text.replace("\\", r"\\") + '"')] == good


@pytest.mark.parametrize("name", [*EXAMPLES, "relative-json-pointer", "idn-hostname", "uuid"])
def test_random_values_of_a_format_pass_its_checker(spelled, name):
    assert (answers := spelled.answers({"format": name}, 4))
    assert not [error for answer in answers for error in schema_errors({"format": name}, answer)]


def test_the_dates_are_those_of_the_calendar():
    days = [*product(range(10_000), [2], [29]), *product([2023, 2024], range(14), range(33))]
    for year, month, day in days:
        try:
            exists = bool(dt.date(year, month, day))
        except ValueError:
            exists = False
        assert bool(re.fullmatch(FORMATS["date"], f"{year:04}-{month:02}-{day:02}")) == exists
