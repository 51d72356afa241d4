"""The id that identifies one request, to its client and in the logs."""

import re
import secrets


def request_id(offered: str | bytes | None) -> str:
    """The id that the client offered, if it is safe in a header and a log line. Otherwise a new one."""
    if isinstance(offered, str) and re.fullmatch(r"[!-~]{1,128}", offered):
        return offered
    return secrets.token_hex(16)
