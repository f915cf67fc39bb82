"""How the daemon fails to start, and how it reports its own bugs."""

import logging
import traceback

log = logging.getLogger(__name__)


class StartupError(Exception):
    """The daemon cannot start. The message says why, and what to do about it."""


def log_fault(error: BaseException) -> None:
    # The exception's message is left out, since it may quote a client's text.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
