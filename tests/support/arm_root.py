"""Debian root file systems for ARM, and disk images made from them. No ARM code runs to make either."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from llmuxd.tools.engine_source import cache_directory

PYTHON = "python3.15"
PACKAGES = {"armhf": PYTHON, "arm64": f"{PYTHON},busybox,systemd,libacl1,libseccomp2,udev"}
APPS = {"camera": 1001, "voice": 1002, "outsider": 1003}

# Runs each base64 line that arrives on the second UART as a script, and answers "STATUS BASE64-OUTPUT".
AGENT = """\
#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/busybox
exec </dev/ttyS1 >/dev/ttyS1
stty raw -echo
echo ready
while read -r script; do
    echo "$script" | base64 -d >/run/script
    sh -e /run/script </dev/null >/run/output 2>&1
    echo "$? $(base64 -w 0 /run/output)"
done
"""
RC_SCRIPT = """\
export PATH=/busybox
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t tmpfs -o mode=755 run /run
syslogd -C256
for script in /etc/init.d/S*; do $script start; done
"""
# What the packages' install scripts would have written, and the test's own way in.
FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\n"
    + "".join(f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in APPS.items()),
    "etc/group": "root:x:0:\n" + "".join(f"{name}:x:{uid}:\n" for name, uid in APPS.items()),
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/inittab": "::sysinit:/bin/sh /etc/init.d/rcS\n::respawn:/sbin/agent\n",
    "etc/init.d/rcS": RC_SCRIPT,
    "etc/systemd/system/agent.service": "[Service]\nExecStart=/sbin/agent\n",
    "sbin/agent": AGENT,
}


def _extracted(suite, architecture, packages):
    root = cache_directory() / "roots" / f"{suite}-{architecture}"
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            options = ["--mode=root", "--skip=check/qemu", "--variant=extract", f"--arch={architecture}"]
            # mmdebstrap ignores the host's apt settings, and a host whose mirror is a snapshot has this one.
            setting = subprocess.check_output(["apt-config", "dump", "Acquire::Check-Valid-Until"], text=True)
            options += [f"--aptopt={line}" for line in setting.splitlines()]
            staged = Path(scratch, "root")
            subprocess.run(["mmdebstrap", *options, f"--include={packages}", suite, staged], check=True)
            staged.rename(root)
    return root


def debian_root(architecture):
    root = _extracted("forky", architecture, PACKAGES[architecture])
    links = {"bin": "usr/bin", "sbin": "usr/sbin", "lib": "usr/lib", "usr/bin/python3": PYTHON}
    for name, target in links.items():
        if not (root / name).is_symlink():
            (root / name).symlink_to(target)
    return root


def debian_kernel():
    """Linux 6.1, since vendors' kernels are years older than the programs on them."""
    (kernel,) = _extracted("bookworm", "arm64", "linux-image-cloud-arm64").glob("boot/vmlinuz-*")
    return kernel


def write_disk_image(image, data):
    """A bootable aarch64 disk with no pip and no compiler. `data` names the files to put in its /data."""
    with tempfile.TemporaryDirectory(dir=image.parent) as scratch:
        tree = Path(scratch, "root")
        shutil.copytree(debian_root("arm64"), tree, symlinks=True, ignore=shutil.ignore_patterns("dev"))
        for name in ("busybox", "data", "dev", "opt", "proc", "root", "run", "sys", "var/tmp"):
            (tree / name).mkdir(exist_ok=True)
        for applet in subprocess.check_output(["busybox", "--list"], text=True).split():
            (tree / "busybox" / applet).symlink_to("/bin/busybox")
        for applet in ("sh", "rm"):
            (tree / "bin" / applet).symlink_to("busybox")
        for name, text in FILES.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(text)
        (tree / "sbin/agent").chmod(0o755)
        for name, source in data.items():
            shutil.copyfile(source, tree / "data" / name)
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", tree, image, "2G"], check=True)
    return image
