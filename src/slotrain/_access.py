"""Who may call a server: anyone on this machine, and beyond it whoever has the token."""

import hmac
import ipaddress
import re

from slotrain.errors import InputError

TOKEN_HEADER = "authorization"


def bearer(token: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1000}", token):
        raise InputError("a token must be 1 to 1000 ASCII letters, digits or marks, with no space")
    return f"Bearer {token}"


class Access:
    def __init__(self, host: str, token: str | None, command: str) -> None:
        if token is None and not _is_loopback(host):
            raise InputError(
                f"a server on {host!r} can be reached by others, so it needs a token;"
                f" `slotrain {command}` takes it from SLOTRAIN_TOKEN"
            )
        self._bearer = None if token is None else bearer(token).encode()

    def admits(self, header: str) -> bool:
        return self._bearer is None or hmac.compare_digest(header.encode(), self._bearer)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
