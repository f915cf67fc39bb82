"""The part of a bundle that is the same for every CPU."""

import ast
import importlib.metadata
import shutil
import sys
from pathlib import Path

import llmuxd

# Without their optional C extensions, which suit only one Python version each.
_DISTRIBUTIONS = ("jinja2", "markupsafe", "msgpack", "pyserial", "typing_extensions")
_RUN_ON_THE_BOARD = ("board", "daemon", "protocol", "tools/ctl", "tools/bundle/install*.py")


def add_pure_python(packages: Path) -> None:
    """Copies llmuxd, and its dependencies as this environment has them, licences included."""
    shutil.copytree(
        Path(llmuxd.__file__).parent, packages / "llmuxd", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in _DISTRIBUTIONS:
        for file in importlib.metadata.files(name) or ():
            if file.suffix == ".py" or file.parts[0].endswith(".dist-info"):
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), packages / file)


def standard_modules(package: Path) -> list[str]:
    """The standard library modules that the daemon, llmuxctl and the installer cannot start without."""
    names: set[str] = set()
    for path in (path for pattern in _RUN_ON_THE_BOARD for path in package.glob(pattern)):
        for source in path.rglob("*.py") if path.is_dir() else [path]:
            # An import inside a function or a `try` is one that the program can do without.
            for statement in ast.parse(source.read_bytes()).body:
                if isinstance(statement, ast.Import):
                    names.update(alias.name for alias in statement.names)
                elif isinstance(statement, ast.ImportFrom) and statement.module:
                    names.add(statement.module)
    return sorted(name for name in names if name.partition(".")[0] in sys.stdlib_module_names)
