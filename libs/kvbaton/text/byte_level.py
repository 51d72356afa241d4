"""Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100 on."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_STAND_INS = {byte: 0x100 + rank for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))}
_BYTES = {stand_in: byte for byte, stand_in in _STAND_INS.items()}


def to_piece(data: bytes) -> str:
    return data.decode("latin-1").translate(_STAND_INS)


def to_bytes(piece: str) -> bytes:
    return piece.translate(_BYTES).encode("latin-1", errors="replace")
