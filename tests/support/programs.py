"""Programs from Debian packages that some tests need."""

import os
import shutil
import subprocess

import pytest


def require_program(program, package):
    """Gives its path. Where it is missing the test is skipped, except in CI, which must run everything."""
    path = shutil.which(program)
    if not path:
        reason = f"{program} is missing: apt-get install {package}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path


def busybox_environment(directory):
    """An environment whose PATH holds BusyBox's applets and nothing else."""
    busybox = require_program("busybox", "busybox")
    directory.mkdir()
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        (directory / applet).symlink_to(busybox)
    return {"PATH": str(directory)}
