"""Installed outside the checkout, the package pulls a model and chats."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout's files as they are now, committed to a repository of their own."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name, follow_symlinks=False)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments)
    return copy


def wheel_of(repository, directory):
    """Built by way of the source archive, so that both are shown to be complete."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, repository)
    return next(directory.glob("*.whl"))


def url_of(repository, directory):
    return f"git+file://{repository}"


def package_files(package):
    return {
        Path(directory, name).relative_to(package)
        for directory, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__init__.py" in names
    }


@pytest.mark.parametrize("source", [wheel_of, url_of])
def test_an_installed_copy_pulls_and_chats(source, repository, smol_model):
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as name:
        root = Path(name)
        venv.create(root / "venv", symlinks=True)
        programs, (packages,) = root / "venv/bin", root.glob("venv/lib/*/site-packages")
        # The engine takes minutes to compile, so it and the other dependencies are borrowed.
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
        run(programs / "python", "-m", "pip", "install", *offline, source(repository, root), cwd=root)
        found = run(programs / "python", "-c", "import llmuxd; print(llmuxd.__path__[0])", cwd=root)
        assert Path(found) == packages / "llmuxd"
        assert package_files(packages / "llmuxd") == package_files(repository / "src/llmuxd")

        (root / "models").mkdir()
        (root / "models" / smol_model.name).symlink_to(smol_model)
        names = {"LLMUXD_MODELS": root / "models", "LLMUXD_SOCKET": root / "sock"}
        there = {"cwd": root, "env": os.environ | names}
        run(programs / "llmuxctl", "pull", "smollm2", **there)
        command = [programs / "llmuxd", "--state-dir", "state", "--threads", "1", "--memory", "320M"]
        with subprocess.Popen(command, **there) as daemon:
            try:
                run(programs / "llmuxctl", "wait", **there)
                question = ("--temperature", "0", "--max-tokens", "12", "What is the capital of France?")
                assert "Paris" in run(programs / "llmuxctl", "ask", *question, input="", **there)
            finally:
                daemon.kill()
