"""How messages become bytes, each with a check that shows when it is torn, stale or forged.

A *line* is one JSON object whose last key is `check`. A *frame* is a text header, with its
payload's length and check, followed by the payload. Without a key the check is a CRC-32. With
one it is a keyed BLAKE2 of the farm's id, the file's name, the offset and the content, so that
nothing can be altered, moved or brought in from another farm.
"""

import hashlib
import hmac
import json
import threading
from functools import cache
from typing import Any
from zlib import crc32

import msgspec

_LENGTH_DIGITS = 10
_encode_json = msgspec.json.Encoder().encode
encode_binary = msgspec.msgpack.Encoder().encode
# msgspec 0.19 crashes if one thread uses a class whose fields another is still preparing.
_preparing = threading.RLock()


@cache
def _decoders(kind: Any) -> tuple[msgspec.json.Decoder[Any], msgspec.msgpack.Decoder[Any]]:
    with _preparing:
        return msgspec.json.Decoder(kind), msgspec.msgpack.Decoder(kind)


def convert(value: object, kind: Any) -> Any:
    """Check plain data against a type. It raises msgspec's ValidationError."""
    _decoders(kind)
    return msgspec.convert(value, kind, str_keys=True)


def encode_text(message: object) -> bytes:
    try:
        return _encode_json(message)
    except UnicodeEncodeError:  # A name that is not UTF-8, which only `json` will escape.
        return json.dumps(msgspec.to_builtins(message), separators=(",", ":")).encode()


def decode(payload: bytes, kind: Any) -> Any:
    """A message from either encoding. Raises ValueError if it is not of that kind."""
    text, binary = _decoders(kind)
    try:
        if not payload.startswith(b"{"):
            return binary.decode(payload)
        if b"\\udc" in payload:
            return convert(json.loads(payload), kind)
        return text.decode(payload)
    except msgspec.DecodeError as error:  # In msgspec 0.19 it is no ValueError.
        raise ValueError(str(error)) from None


class _RunningCrc:
    _crc = 0

    def update(self, data: bytes | bytearray | memoryview) -> None:
        self._crc = crc32(data, self._crc)

    def hexdigest(self) -> str:
        return f"{self._crc:08x}"


class Checksum:
    def __init__(self, farm_id: str = "", key: bytes | None = None) -> None:
        self._key = key and hashlib.blake2b(farm_id.encode() + b"\0" + key).digest()
        digits = len(self.check("", 0, b""))
        self._line_tail = len(b',"check":""}') + digits
        self.header_size = _LENGTH_DIGITS + digits + 2

    def check(self, file: str, offset: int, content: bytes) -> bytes:
        if not self._key:
            return b"%08x" % crc32(content)
        mac = hashlib.blake2b(f"{file}\0{offset}\0".encode(), key=self._key, digest_size=16)
        mac.update(content)
        return mac.hexdigest().encode()

    def running_check(self) -> "hashlib.blake2b | _RunningCrc":
        """For a file that is written in pieces."""
        return hashlib.blake2b(key=self._key, digest_size=16) if self._key else _RunningCrc()

    def line(self, file: str, offset: int, message: object) -> bytes:
        body = encode_text(message)[:-1]
        return b'%b,"check":"%b"}\n' % (body, self.check(file, offset, body))

    def open_line(self, file: str, offset: int, line: bytes, kind: Any) -> Any:
        """The message in a line without its newline, or None if the line is not sound."""
        body, tail = line[: -self._line_tail], line[-self._line_tail :]
        if not hmac.compare_digest(tail, b',"check":"%b"}' % self.check(file, offset, body)):
            return None
        try:
            return decode(line, kind)
        except ValueError:
            return None

    def frame(self, file: str, offset: int, payload: bytes) -> bytes:
        check = self.check(file, offset, payload)
        return b"%0*x %b\n%b\n" % (_LENGTH_DIGITS, len(payload), check, payload)

    def frame_size(self, header: bytes) -> int | None:
        digits = header[:_LENGTH_DIGITS]
        if len(header) < self.header_size or digits.strip(b"0123456789abcdef"):
            return None
        return self.header_size + int(digits, 16) + 1

    def open_frame(self, file: str, offset: int, frame: bytes) -> bytes | None:
        payload = frame[self.header_size : -1]
        check = frame[_LENGTH_DIGITS + 1 : self.header_size - 1]
        whole = self.frame_size(frame[: self.header_size]) == len(frame)
        sound = whole and hmac.compare_digest(check, self.check(file, offset, payload))
        return payload if sound else None
