"""What people ask a model for with pydantic: the types and constraints of its manual, and whole models made of them."""

import datetime as dt
import ipaddress as ip
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar
from uuid import UUID

import pydantic as p
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

T = TypeVar("T")
Colour = StrEnum("Colour", ["red", "green", "blue", "blueish"])
Priority = IntEnum("Priority", {"low": 1, "high": 2, "urgent": 10})
Mixed = Enum("Mixed", {"one": 1, "half": 0.5, "word": "word", "nothing": None})
Region = StrEnum("Region", [a + b for a in "abcdefghijklmno" for b in "abcdefghijklmno"])


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


def matching(pattern, **limits):
    """pydantic checks lookarounds and backreferences only in a compiled pattern."""
    return limited(str, pattern=re.compile(pattern) if re.search(r"\(\?<?[=!]|\\1", pattern) else pattern, **limits)


def decimal_of_2_12(digits):
    """That release gave the string a pattern."""
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + digits}
    return Annotated[Decimal, p.WithJsonSchema({"anyOf": [{"type": "number"}, text]})]


Decimal212 = decimal_of_2_12(r"\d*\.?\d*$")


class Point(BaseModel, frozen=True):
    x: int
    y: int


class Switch(BaseModel, frozen=True):
    colour: Colour
    on: bool


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    tricks: set[str] = set()


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


class Sum(BaseModel):
    op: Literal["+", "-"]
    left: "Sum | float"
    right: "Sum | float"


class Page(BaseModel, Generic[T]):
    items: list[T]
    next_cursor: str | None = None


class Open(BaseModel, extra="allow"):
    name: str


class Closed(BaseModel, extra="forbid"):
    name: str = Field(alias="full-name", description='The "whole" name.', examples=["A B"])
    age: int | None = Field(None, deprecated=True)


class Empty(BaseModel):
    pass


class Options(TypedDict):
    depth: int
    follow: NotRequired[bool]


class Span(NamedTuple):
    start: int
    end: int = 0


@dataclass
class Box:
    corner: Point
    size: tuple[float, float] = (1, 1)


class Address(BaseModel):
    street: str = Field(min_length=1, max_length=100)
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")
    country: Region


class Customer(BaseModel):
    id: UUID
    email: p.EmailStr
    born: dt.date | None
    addresses: list[Address] = Field(max_length=2)
    tags: set[str]


class Line(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]{3}-\d{4}$")
    quantity: p.PositiveInt
    price: Decimal212


class Invoice(BaseModel):
    issued: dt.datetime
    lines: list[Line] = Field(min_length=1)
    discount: float = Field(0, ge=0, le=1, multiple_of=0.05)
    currency: Literal["EUR", "USD", "¥"]


class Meeting(BaseModel):
    title: str
    day: dt.date
    starts: dt.time
    lasts: dt.timedelta
    weekdays: set[Literal["mon", "tue", "wed", "thu", "fri"]]
    link: p.AnyUrl | None = None


class Step(BaseModel):
    explanation: str
    output: str


class Reasoning(BaseModel):
    steps: list[Step]
    final_answer: str
    confidence: float = Field(ge=0, le=1)


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)
    scores: dict[Colour, limited(float, ge=0, le=10)]
    summary: str = Field(max_length=280)


class Service(BaseModel):
    name: str = Field(pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$", max_length=63)
    ports: set[limited(int, ge=1, le=65535)]
    env: dict[matching(r"^[A-Z_][A-Z0-9_]*$"), str]
    host: p.IPvAnyAddress


class Payment(BaseModel):
    model_config = ConfigDict(json_schema_extra={"dependentRequired": {"card": ["expiry"]}})
    card: str | None = None
    expiry: str | None = None


class Delivery(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={"if": {"properties": {"by_post": {"const": True}}}, "then": {"required": ["address"]}}
    )
    by_post: bool
    address: str = ""


PATTERNS = {
    "slug": r"^[a-z0-9]+(?:-[a-z0-9]+)*$",
    "phone": r"^\+?1?[-. ]?\(?\d{3}\)?[-. ]?\d{3}[-. ]?\d{4}$",
    "hex colour": r"^#(?:[0-9a-fA-F]{3}){1,2}$",
    "version": r"^v?(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(-[\w.]+)?$",
    "clock": r"^([01]\d|2[0-3]):[0-5]\d$",
    "simple email": r"^[^@\s]+@[^@\s]+\.[^@\s]+$",
    "link": r"^https?://\S+$",
    "file name": r"\.(png|jpe?g)$",
    "not blank": r"\S",
    "trimmed": r"^\S(.*\S)?$",
    "any case": r"(?i)^(yes|no)$",
    "Windows path": r'^[A-Z]:\\[^<>:"|?*]*$',
    "few words": r"^\w+( \w+){0,4}$",
    "named groups": r"^(?P<year>\d{4})-Q(?P<quarter>[1-4])$",
    "whole word": r"\b[A-Z]{2,5}\b",
    "letters": r"^\p{L}+$",
    "personal name": r"^\p{Lu}[\p{L}\p{M}' -]*$",
    "Han": r"^\p{Han}{1,4}$",
    "Cyrillic range": r"^[А-Яа-яЁё ]+$",  # noqa: RUF001
    "no control characters": r"^\P{Cc}*$",
    "password": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&])[A-Za-z\d@$!%*?&]{8,}$",
    "not reserved": r"^(?!admin$|root$)[a-z]{3,8}$",
    "not only spaces": r"^(?!\s*$).+",
    "without a word": r"^((?!ab).)*$",
    "user name": r"^(?=.{3,16}$)(?![_.])(?!.*[_.]{2})[a-z0-9._]+(?<![_.])$",
    "domain": r"^((?!-)[A-Za-z0-9-]{1,63}(?<!-)\.)+[A-Za-z]{2,6}$",
    "social security": r"^(?!000|666)[0-8]\d{2}-(?!00)\d{2}-(?!0000)\d{4}$",
    "same separator": r"^\d{4}([-/])\d{2}\1\d{2}$",
}

# An answer that fits the schema of one of these must also pass pydantic.
TYPES = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "None": None,
    "Any": Any,
    "bytes": bytes,
    "JsonValue": p.JsonValue,
    "StrictInt": p.StrictInt,
    "PositiveInt": p.PositiveInt,
    "NegativeInt": p.NegativeInt,
    "PositiveFloat": p.PositiveFloat,
    "NonNegativeFloat": p.NonNegativeFloat,
    "NonPositiveFloat": p.NonPositiveFloat,
    "FiniteFloat": p.FiniteFloat,
    "int in a range": limited(int, ge=-40, lt=125),
    "int64": limited(int, ge=-(2**63), lt=2**63),
    "int in fives": limited(int, multiple_of=5),
    "int in fifteens, in a range": limited(int, multiple_of=15, gt=0, le=240),
    "latitude": limited(float, ge=-90, le=90),
    "open interval": limited(float, gt=0, lt=1),
    "small float": limited(float, ge=1e-6, le=0.1),
    "float from 1.5": limited(float, ge=1.5),
    "cents": limited(float, multiple_of=0.01),
    "cents in a range": limited(float, multiple_of=0.01, gt=0, le=999.99),
    "tenths": limited(float, multiple_of=0.1, ge=-1, le=1),
    "half stars": limited(float, multiple_of=0.5, ge=0.5, le=5),
    "Decimal of 2.12": Decimal212,
    "short str": limited(str, min_length=2, max_length=5),
    "long str": limited(str, min_length=20, max_length=5000),
    "pattern and length": matching(r"^[a-z]+\d*$", min_length=4, max_length=9),
    **{f"pattern: {name}": matching(pattern) for name, pattern in PATTERNS.items()},
    "SecretStr": p.SecretStr,
    "Path": Path,
    "Pattern": re.Pattern,
    "date": dt.date,
    "datetime": dt.datetime,
    "AwareDatetime": p.AwareDatetime,
    "time": dt.time,
    "timedelta": dt.timedelta,
    "UUID": UUID,
    "UUID1": p.UUID1,
    "UUID4": p.UUID4,
    "UUID7": p.UUID7,
    "EmailStr": p.EmailStr,
    "short EmailStr": limited(p.EmailStr, max_length=30),
    "NameEmail": p.NameEmail,
    "AnyUrl": p.AnyUrl,
    "IPv4Address": ip.IPv4Address,
    "IPv6Address": ip.IPv6Address,
    "IPv4Network": ip.IPv4Network,
    "IPv6Network": ip.IPv6Network,
    "IPv4Interface": ip.IPv4Interface,
    "IPvAnyAddress": p.IPvAnyAddress,
    "IPvAnyInterface": p.IPvAnyInterface,
    "IPvAnyNetwork": p.IPvAnyNetwork,
    "Base64Bytes": p.Base64Bytes,
    "Base64UrlBytes": p.Base64UrlBytes,
    "one Literal": Literal["only"],
    "Literal": Literal["a", "b c", 'say "hi"', "日本語"],
    "mixed Literal": Literal[1, "1", True, None],
    "StrEnum": Colour,
    "IntEnum": Priority,
    "mixed Enum": Mixed,
    "large Enum": Region,
    "optional": int | None,
    "union of scalars": int | float | str | bool,
    "union of formats": dt.date | dt.datetime | UUID,
    "Literal or str": Literal["auto"] | str,
    "one or many": str | list[str],
    "union of models": Cat | Dog | Point,
    "tagged union": limited(Cat | Dog, discriminator="kind"),
    "list of tagged unions": list[limited(Cat | Dog, discriminator="kind") | None],
    "list": list,
    "list[str]": list[str],
    "counted list": limited(list[int], min_length=2, max_length=4),
    "matrix": list[limited(list[float], min_length=3, max_length=3)],
    "list[date]": list[dt.date],
    "Sequence": Sequence[Colour],
    "deque": deque[int],
    "tuple": tuple[str, int, bool],
    "empty tuple": tuple[()],
    "open tuple": tuple[int, ...],
    "NamedTuple": Span,
    "set[str]": set[str],
    "set[int]": set[int],
    "set[float]": set[float],
    "set[bool]": set[bool],
    "set[UUID]": set[UUID],
    "set[Enum]": set[Colour],
    "set[IntEnum]": frozenset[Priority],
    "set[large Enum]": set[Region],
    "set[Enum | None]": set[Colour | None],
    "counted set[Enum]": limited(set[Colour], min_length=2, max_length=3),
    "counted set[str]": limited(set[limited(str, max_length=1)], min_length=3, max_length=5),
    "set of small ints": limited(set[limited(int, ge=0, le=6)], min_length=5),
    "set[tuple]": set[tuple[Colour, bool]],
    "set[model]": set[Point],
    "set of few models": limited(set[Switch], min_length=4),
    "set[frozenset]": set[frozenset[Colour]],
    "dict": dict,
    "dict[str, Any]": dict[str, Any],
    "dict[str, int]": dict[str, int],
    "dict[str, model]": Mapping[str, Point],
    "dict[str, set]": dict[str, set[str]],
    "dict of dicts": dict[str, dict[str, float]],
    "dict[Enum, int]": dict[Colour, int],
    "dict[large Enum, bool]": dict[Region, bool],
    "dict[Literal, list]": dict[Literal["pros", "cons"], list[str]],
    "dict[UUID, str]": dict[UUID, str],
    "dict[date, float]": dict[dt.date, float],
    "dict[pattern, int]": dict[matching(r"^[a-z]{2}$"), int],
    "dict[short str, int]": dict[limited(str, min_length=1, max_length=3), int],
    "dict, not empty": limited(dict[str, int], min_length=1),
    "counted dict": limited(dict[str, bool], min_length=2, max_length=3),
    "counted dict[Enum, int]": limited(dict[Colour, int], min_length=3),
    "OrderedDict": OrderedDict[str, int],
    "defaultdict": defaultdict[str, list[int]],
    "Counter": Counter[str],
    "TypedDict": Options,
    "dataclass": Box,
    "generic model": Page[Point],
    "RootModel": p.RootModel[list[Point]],
    **{model.__name__: model for model in (Tree, Sum, Open, Closed, Empty, Address, Customer, Invoice, Meeting)},
    **{model.__name__: model for model in (Reasoning, Review, Service, Payment, Delivery)},
}

# For these, pydantic checks something that it leaves out of the schema. Only the schema can be held.
STRICTER_THAN_THEIR_SCHEMAS = {
    "HttpUrl": p.HttpUrl,  # the scheme
    "PostgresDsn": p.PostgresDsn,
    "PastDate": p.PastDate,
    "NaiveDatetime": p.NaiveDatetime,
    "date in a range": limited(dt.date, ge=dt.date(2020, 1, 1)),
    "Decimal": Decimal,  # that the string is a number
    "money of 2.12": decimal_of_2_12(r"(?:\d{0,4}|(?=[\d.]{1,7}0*$)\d{0,4}\.\d{0,2}0*$)"),  # as below
    "money": limited(Decimal, max_digits=6, decimal_places=2),  # the digits of a JSON number
    "positive Decimal": limited(Decimal, gt=0),  # the bound on a string
    "Decimal in cents": limited(Decimal, multiple_of=Decimal("0.01"), ge=0),
    "Fraction": Fraction,
    "complex": complex,
    "ByteSize": p.ByteSize,  # the unit
    "Json": p.Json[list[int]],  # "contentSchema" is an annotation
    "Base64Str": p.Base64Str,  # that the bytes are UTF-8
    "dict[int, str]": dict[int, str],
    "dict[IntEnum, str]": dict[Priority, str],
}


def model_of(name):
    """A class is sent as it is, and any other type as the one field of a class."""
    kind = (TYPES | STRICTER_THAN_THEIR_SCHEMAS)[name]
    is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
    return kind if is_model else p.create_model("Answer", value=(kind, ...))
