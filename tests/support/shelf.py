"""A daemon with a `model_dir` of tiny models that answer differently."""

from llmuxd.daemon.storage.model_store import SHORT_NAMES
from llmuxd.tools.soak.tiny_models import write_tiny_model

ALIAS = "smollm2"
ALIASED = SHORT_NAMES[ALIAS]
HOSTILE = '温\x1b[2J\r\n"\\\x9b' + "n" * 90
BRIEFLY = {"max_tokens": 12, "temperature": 0}


def add_model(daemon, name, **options):
    write_tiny_model(daemon.options["model_dir"] / f"{name}.gguf", "llama", **options)


def start_shelf(start_daemon, directory):
    """Serves `main`, which is the default, and ALIASED, which has a smaller window."""
    directory.mkdir()
    write_tiny_model(directory / "main.gguf", "llama")
    write_tiny_model(directory / f"{ALIASED}.gguf", "llama", seed=1, context=512)
    return start_daemon(directory / "main.gguf", model_dir=directory)


def loaded(client):
    return {model["name"] for model in client.models() if model["loaded"]}
