"""Puts a model in the store, whole or not at all."""

import contextlib
import fcntl
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from llmuxd.daemon.storage.model_store import models_directory
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.catalog import Recipe

NAME = r"\w[\w.+-]*"
REPOSITORY = f"{NAME}/{NAME}"


def pull_recipe(recipe: Recipe) -> Path:
    def make(work: Path) -> Path:
        from llmuxd.tools.pull.build import build_recipe

        return build_recipe(recipe, work)

    return _install(models_directory() / recipe.file_name, make)


def pull_gguf(repository: str, file: str) -> Path:
    def make(work: Path) -> Path:
        from llmuxd.tools.pull.hub import download_gguf

        return download_gguf(repository, file, work)

    # Both become part of a path, which must stay inside the store.
    if not re.fullmatch(REPOSITORY, repository):
        raise bad_input(f"{repository!r} is not a Hugging Face repository, which is written OWNER/NAME")
    if not re.fullmatch(rf"({NAME}/)*{NAME}\.gguf", file, re.IGNORECASE):
        raise bad_input(f"{file!r} is not the name of a .gguf file in a repository")
    return _install(models_directory() / repository / file, make)


def _install(target: Path, make: Callable[[Path], Path]) -> Path:
    if not target.exists():
        with workspace(target) as work:
            if not target.exists():  # another pull made it while this one waited
                publish(make(work), target)
    return target


@contextlib.contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """Locks the store. The directory outlives an interruption, so that downloads are not repeated."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with (models_directory() / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another pull to finish.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        work = target.with_name(f".{target.name}.partial")
        work.mkdir(exist_ok=True)
        try:
            yield work
        except LlmuxdError as error:
            if error.code == Code.INVALID_REQUEST:  # trying again would not help
                shutil.rmtree(work)
            raise
        shutil.rmtree(work)


def publish(made: Path, target: Path) -> None:
    with made.open("rb") as file:
        os.fsync(file.fileno())
    made.replace(target)
