from support.pulling import folder, pull, refusal  # noqa: F401
