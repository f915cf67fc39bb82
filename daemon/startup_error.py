"""The one way start-up fails."""


class StartupError(Exception):
    """The daemon cannot start. The message says why, and what to do about it."""
