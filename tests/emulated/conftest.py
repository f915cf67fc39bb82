"""Installs the emulators and cross compilers, builds the bundles, and boots the boards."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.arm_root import write_disk_image
from support.emulator import EmulatedBoard

DEBIAN_PACKAGES = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "arm-linux-gnueabihf-g++": "g++-arm-linux-gnueabihf",
    "busybox": "busybox",
    "cmake": "cmake",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "qemu-arm-static": "qemu-user-static",
    "qemu-system-aarch64": "qemu-system-arm",
}


@pytest.fixture(scope="session")
def debian_packages():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        pytest.exit("the emulated board is made from Debian packages: run this as root on Debian", 1)
    if missing := [package for program, package in DEBIAN_PACKAGES.items() if not shutil.which(program)]:
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update"], check=True)
        subprocess.run(
            ["apt-get", "install", "-y", "--no-install-recommends", *missing], check=True, env=environment
        )


@pytest.fixture(scope="session")
def bundle(debian_packages, tmp_path_factory):
    """Gives the tarball for a target: bundle("cortex-a9")."""
    output = tmp_path_factory.mktemp("bundles")

    @functools.cache
    def build(target):
        command = [sys.executable, "-m", "llmuxd.tools.bundle", target, "--output", output]
        return Path(subprocess.check_output(command, text=True).strip())

    return build


@pytest.fixture(scope="module")
def boot(bundle, tiny_model, tmp_path_factory):
    """Boots a new board with the Cortex-A55 bundle unpacked in /data/bundle, and /data/tiny.gguf."""
    directory = tmp_path_factory.mktemp("board")
    boards = []

    def boot_board(init, kernel_arguments="", **models):
        data = {"bundle.tar.gz": bundle("cortex-a55"), "tiny.gguf": tiny_model("llama")}
        data |= {f"{name}.gguf": path for name, path in models.items()}
        image = write_disk_image(directory / f"{len(boards)}.img", data)
        boards.append(board := EmulatedBoard(image, init, kernel_arguments))
        board.power_on()
        board.run("cd /data; busybox tar xzf bundle.tar.gz; mv llmuxd-* bundle")
        return board

    yield boot_board
    for board in boards:
        board.cut_power()
        board.image.unlink()
