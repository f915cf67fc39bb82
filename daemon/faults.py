"""Reports the daemon's own bugs."""

import logging
import traceback

log = logging.getLogger(__name__)


def log_fault(error: BaseException) -> None:
    # The exception's message is left out, since it may quote a client's text.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
