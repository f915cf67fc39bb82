"""Commands for child processes that run this very installation, however it was installed."""

import sys


def python_command(program: str) -> list[str]:
    # Our import path and no other: `-c` alone would also import from the current directory.
    return [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {program}"]


def daemon_command(*arguments: str) -> list[str]:
    return [*python_command("from llmuxd.daemon.main import main; sys.exit(main())"), *arguments]
