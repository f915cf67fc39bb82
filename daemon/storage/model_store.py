"""Where `llmuxctl pull` keeps models, and which of them the daemon uses when it is given none."""

import os
from pathlib import Path

_DEFAULT_LINK = "default"
# What `llmuxctl pull` calls the models that it makes, and the stems of their files.
SHORT_NAMES = {
    "granite": "granite-4.0-350m-Q5_K_M",
    "granite-en": "granite-4.0-350m-en-Q5_K_M",
    "smollm2": "SmolLM2-135M-Instruct-Q8_0",
    "smollm2-q4": "SmolLM2-135M-Instruct-Q4_0",
    "minilm": "all-MiniLM-L6-v2-Q8_0",
    "minilm-multilingual": "paraphrase-multilingual-MiniLM-L12-v2-Q8_0",
}


def models_directory() -> Path:
    if chosen := os.environ.get("LLMUXD_MODELS"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "llmuxd/models"


def default_model(directory: Path | None = None) -> Path | None:
    """What was pulled last, unless it has since been deleted."""
    link = (directory or models_directory()) / _DEFAULT_LINK
    return link.resolve() if link.is_file() else None


def set_default_model(model: Path) -> None:
    directory = models_directory()
    if default_model() == model.resolve():
        return  # so that pulling again works on a read-only file system
    # Relative, so that the directory can be copied to a board as it is.
    staged = directory / f".{_DEFAULT_LINK}.{os.getpid()}"
    staged.unlink(missing_ok=True)
    staged.symlink_to(model.relative_to(directory))
    staged.replace(directory / _DEFAULT_LINK)
