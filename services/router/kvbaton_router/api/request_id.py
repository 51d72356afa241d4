"""The id by which a client and the logs can speak of one request."""

import re
import secrets


def request_id(offered: str | bytes | None) -> str:
    """The client's own, if it is fit for a header and a log line; otherwise a new one."""
    if isinstance(offered, str) and re.fullmatch(r"[!-~]{1,128}", offered):
        return offered
    return secrets.token_hex(16)
