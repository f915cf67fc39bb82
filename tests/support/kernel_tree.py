"""A directory that stands in for a board's /proc and /sys."""

MIB = 1024 * 1024


def write_tree(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


def board_tree(root, files=(), available_mib=436, total_mib=476, held_mib=0, cma_mib=None):
    """A kernel with no cgroups, pressure or sensors, plus `files`."""
    meminfo = (
        f"MemTotal:  {total_mib * 1024} kB\nMemFree:   1024 kB\nMemAvailable:  {available_mib * 1024} kB"
    )
    if cma_mib is not None:
        meminfo += f"\nCmaTotal:  {cma_mib * 1024} kB\nCmaFree:   {cma_mib * 1024} kB"
    status = f"Name:\tllmuxd\nVmHWM:\t  90112 kB\nVmRSS:\t {(held_mib + 8) * 1024} kB"
    status += f"\nRssAnon:\t {held_mib * 1024} kB"
    return write_tree(root, {"proc/meminfo": meminfo, "proc/self/status": status, **dict(files)})
