"""A custom tool takes text, but the model calls it as a function with one string parameter."""

import codecs
import json
import re

_OPENING = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*')


class CustomInput:
    """Takes the string out of `{"input": "..."}` as that streams."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False
        self._utf16 = codecs.getincrementaldecoder("utf-16-le")(errors="replace")  # joins two escapes of a pair

    def read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._in_string:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._in_string, self._unread = True, self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]  # half an escape, or all from the closing quote on
        return self._utf16.decode(json.loads(f'"{whole[0]}"', strict=False).encode("utf-16-le", "surrogatepass"))
