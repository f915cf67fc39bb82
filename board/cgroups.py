"""Finds the cgroups, v1 or v2, whose limits bind this process."""

from pathlib import Path, PurePosixPath

from llmuxd.board.kernel_files import read_text


def cgroup_directories(controller: str, root: Path) -> list[Path]:
    """Our cgroup for `controller`, then its ancestors. Empty on a kernel without cgroups."""
    memberships = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for name in controllers.split(","):
            memberships[name] = PurePosixPath(path).relative_to("/")
    # A hybrid host lists the v2 hierarchy (which has no name) although v1 holds the controller.
    hierarchy = controller if controller in memberships else ""
    if hierarchy not in memberships:
        return []
    mount = root / "sys/fs/cgroup" / hierarchy
    ours = memberships[hierarchy]
    # In a container the mount's top is our own cgroup, and the deeper paths do not exist.
    return [mount / path for path in (ours, *ours.parents) if (mount / path).is_dir()]
