"""What an answer is made of. No piece is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the latest call's arguments, which join up to a JSON object."""

    text: str


Piece = Content | Thought | CallStart | CallArguments
