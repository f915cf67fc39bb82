"""A daemon on MiniLM, variants of that model, and a few model-written examples."""

import shutil

import gguf

from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe
from support.wire import Wire

COMMANDS = {
    "lights": ["Turn on the kitchen light", "Switch the lamp off", "Dim the bedroom lights"],
    "music": ["Play some jazz", "Put on my workout playlist", "I want to hear a song by Abba"],
    "timer": ["Set a timer for ten minutes", "Start a countdown of an hour", "Cancel my egg timer"],
}
EXAMPLES = [{"text": text, "label": label} for label, texts in COMMANDS.items() for text in texts]
UNSEEN = {"Make the hall light brighter": "lights", "Play a rock album": "music", "A 5 minute timer": "timer"}
OFF_TOPIC = ["What is the capital of Peru?", "My invoice is overdue", "How are glaciers formed?"]
PASSAGES = [
    {"id": "battery", "text": "Charge the battery for three hours before first use."},
    {"id": "lens", "text": "Wipe the lens with a soft, dry cloth.", "label": "care"},
    {"id": "重置", "text": "Hold the button for ten seconds to restore factory settings. 🙂"},
]


def write_minilm(path, *, altered=False):
    """An altered one is as good, but its vectors point the other way, and "word" is two tokens to it."""
    draft = shutil.copyfile(pull_recipe(RECIPES["minilm"]), path.with_suffix(".draft"))
    if altered:
        draft.write_bytes(draft.read_bytes().replace("\0▁word".encode(), "\0▁wqrd".encode()))
        for tensor in gguf.GGUFReader(draft, "r+").tensors:
            if tensor.name.startswith("blk.5.layer_output_norm."):
                tensor.data[:] *= -1
    return draft.replace(path)


def start_minilm(start_daemon, directory, **options):
    """Serves it as `main`, alone in `directory`, and gives the daemon and a connection."""
    directory.mkdir(exist_ok=True)
    daemon = start_daemon(write_minilm(directory / "main.gguf"), model_dir=directory, **options)
    return daemon, Wire(daemon.socket)


def notes(count, first=0):
    return [{"id": str(number), "text": f"note {number}"} for number in range(first, first + count)]


def put(wire, name, items, **options):
    return wire.call("collection.put", name=name, items=items, **options)


def classify(wire, name, text, **options):
    return wire.call("collection.classify", name=name, text=text, **options)


def found(wire, name, text, **options):
    return [hit["id"] for hit in wire.call("collection.search", name=name, text=text, **options)["hits"]]


def counts(wire):
    return {each["name"]: each["count"] for each in wire.call("collection.list")["collections"]}
