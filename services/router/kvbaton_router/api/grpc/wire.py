"""Counts a gRPC request's fields before parsing it, since a field of two bytes can take a hundred once parsed.

It also writes the field headers that let a response be serialised in parts.
"""

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from kvbaton.errors import InvalidRequest
from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton_router.request import limits

_VARINT, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}


def parse_request(data: bytes) -> GenerateRequest:
    try:
        if len(data) > limits.JSON_STRUCTURES:
            _count_fields(memoryview(data), GenerateRequest.DESCRIPTOR, 0)
        message = GenerateRequest.FromString(data)
    except (DecodeError, LookupError):
        raise InvalidRequest("the request is not a GenerateRequest") from None
    for name in ("tokens", "stop_token_ids"):  # each of these is packed, and so was counted as one field
        if (count := len(getattr(message, name))) > limits.JSON_VALUES:
            raise InvalidRequest(f"{name} has {count} entries, of {limits.JSON_VALUES} allowed", param=name)
    return message


def _count_fields(data: memoryview, kind: Descriptor, count: int) -> int:
    at = 0
    while at < len(data):
        if (count := count + 1) > limits.JSON_STRUCTURES:
            raise InvalidRequest(f"the request has too many parts: it may have {limits.JSON_STRUCTURES} fields")
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _SIZED:
            size, at = _varint(data, at)
            if size and (field := kind.fields_by_number.get(number % 2**29)) and field.message_type:
                count = _count_fields(data[at : at + size], field.message_type, count)
            at += size
        else:
            at += _FIXED_BYTES[wire_type]
    return count


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Reads the varint at `at`. Returns its value and the offset after it."""
    value = 0
    for i in range(10):
        value |= (data[at + i] & 0x7F) << 7 * i
        if data[at + i] < 0x80:
            return value, at + i + 1
    raise DecodeError


def field_header(number: int, size: int) -> bytes:
    """The tag and length that precede an embedded message of `size` bytes. The field's `number` must be below 16."""
    header = bytearray([number * 8 + _SIZED])
    while size >= 0x80:
        size, low = divmod(size, 0x80)
        header.append(0x80 + low)
    return bytes([*header, size])
