from support.tiny_daemon import connect  # noqa: F401
