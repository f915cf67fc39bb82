import pytest


@pytest.fixture
def start_cramped(start_daemon, tiny_model):
    """Starts a daemon on the tiny model, with a pool that a few sessions overflow."""

    def start(**options):
        return start_daemon(tiny_model(), **{"context": 256, "kv_tokens": 512} | options)

    return start
