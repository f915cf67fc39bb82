from support.tiny_daemon import connect, tiny, wire  # noqa: F401
