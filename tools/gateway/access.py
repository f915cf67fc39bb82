"""Who may use the gateway."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from llmuxd.tools.gateway.failures import Failure


def is_loopback(host: str) -> bool:
    """Judged by the text alone: what a name resolves to is up to whoever owns it."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    # A browser names the page on every request that could start a turn, and the gateway has no pages.
    if "Origin" in headers:
        raise Failure(403, "origin_refused", "web pages may not use this gateway")
    if key is not None:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and given.isascii() and hmac.compare_digest(given.strip(), key)):
            raise Failure(401, "invalid_api_key", "send the gateway's key as 'Authorization: Bearer KEY'")
    # A page whose own name was pointed at this machine is same-origin, but its Host gives it away.
    elif not is_loopback(re.sub(r":\d+$", "", headers.get("Host", ""))):
        raise Failure(403, "host_refused", "without a key, Host must be localhost or a loopback address")
