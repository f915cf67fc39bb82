"""What to say when a command's optional packages are not installed."""

import shlex
import sys
from importlib.metadata import requires

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.ctl.exit_codes import failure


def missing_extra(extra: str, error: ModuleNotFoundError) -> LlmuxdError:
    # The packages by name, not llmuxd[extra], so that it is right wherever llmuxd was installed from.
    try:
        packages = [
            line.partition(";")[0].strip() for line in requires("llmuxd") or [] if f'"{extra}"' in line
        ]
    except ModuleNotFoundError:  # a bundle has no package metadata
        return failure(f"{error.name} is missing: this command needs llmuxd's `{extra}` extra")
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return failure(f"{error.name} is missing. Install the `{extra}` extra: {command}")
