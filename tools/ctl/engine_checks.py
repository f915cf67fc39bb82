"""doctor's checks of the engine: its build against the CPU, the memory plan and KV alignment."""

import re
import signal
import subprocess

from llmuxd.daemon.observe.console.formatting import size
from llmuxd.daemon.observe.console.views import memory_summary, reclaimable_summary
from llmuxd.protocol.status import Memory
from llmuxd.tools.ctl.children import daemon_command, python_command
from llmuxd.tools.ctl.finding import Finding

# The engine's name for a feature, and the kernel's names for it (32-bit and 64-bit ARM differ).
KERNEL_NAMES = {
    "NEON": {"neon", "asimd"},
    "ARM_FMA": {"vfpv4", "asimd"},
    "FP16_VA": {"asimdhp"},
    "DOTPROD": {"asimddp"},
    "MATMUL_INT8": {"i8mm"},
    "SVE": {"sve"},
    "SSE3": {"pni"},
    "SSSE3": {"ssse3"},
    "AVX": {"avx"},
    "AVX2": {"avx2"},
    "AVX_VNNI": {"avx_vnni"},
    "AVX512": {"avx512f"},
    "AVX512_VBMI": {"avx512vbmi"},
    "AVX512_VNNI": {"avx512_vnni"},
    "AVX512_BF16": {"avx512_bf16"},
    "BMI2": {"bmi2"},
    "F16C": {"f16c"},
    "FMA": {"fma"},
}
# Those without which the engine is markedly slower.
FAST_FEATURES = ("NEON", "DOTPROD", "AVX2")
REBUILD = (
    "install the bundle made for this CPU, or build the engine on this machine: uninstall llama-cpp-python, "
    "then install llmuxd again with pip's --no-cache-dir --no-binary llama-cpp-python"
)
MIN_ALIGNMENT = 16
CHILD_TIMEOUT_S = 300

_PRINT_FEATURES = "from llmuxd.daemon.runtime.engine.binding import build_features; print(*build_features())"


def check_cpu(cpu: frozenset[str]) -> Finding:
    code, output = _run(python_command(_PRINT_FEATURES))
    if code != 0:
        return Finding("fail", f"the engine does not load: {_last_words(code, output)}", REBUILD)
    return compare_features(set(output.split()), cpu)


def compare_features(built: set[str], cpu: frozenset[str]) -> Finding:
    if not cpu:
        return Finding("skip", "/proc/cpuinfo lists no features")
    present = {feature for feature, names in KERNEL_NAMES.items() if names & cpu}
    used = [feature for feature in KERNEL_NAMES if feature in built]
    if missing := [feature for feature in used if feature not in present]:
        return Finding("fail", f"the engine needs {', '.join(missing)}, which this CPU lacks", REBUILD)
    if unused := [feature for feature in FAST_FEATURES if feature in present - built]:
        return Finding("warn", f"the engine is slower for not using this CPU's {', '.join(unused)}", REBUILD)
    return Finding(
        "ok", f"the CPU has all that the engine uses: {' '.join(used) or 'no vector instructions'}"
    )


def check_running_memory(memory: Memory) -> Finding:
    if memory["peak_bytes"] > memory["budget_bytes"]:
        fix = (
            "this is a fault in the plan: report it with `llmuxctl mem`, and leave the board that much spare"
        )
        return Finding("fail", f"over budget: {memory_summary(memory)}", fix)
    use = f"using {memory_summary(memory)}; {reclaimable_summary(memory)}"
    return Finding("ok", f"{size(sum(memory['plan'].values()))} planned; {use}")


def try_plan(daemon_arguments: list[str]) -> tuple[Finding, Finding]:
    """The memory plan and the alignment that a daemon would have. It loads the model."""
    code, output = _run(daemon_command("--check", *daemon_arguments))
    if code != 0:
        fix = "set `model` and `memory` to suit each other; `llmuxctl pull` fetches a model that fits"
        return Finding("fail", _last_words(code, output), fix), Finding("skip", "it needs a plan that fits")
    alignment = re.search(r"aligned to (\d+) bytes", output)
    return (
        Finding("ok", output.strip()),
        check_alignment(int(alignment[1]) if alignment else 0),
    )


def check_alignment(alignment: int) -> Finding:
    if alignment == 0:
        return Finding("skip", "the engine did not report it")
    detail = f"KV tensors are aligned to {alignment} bytes"
    if alignment % MIN_ALIGNMENT:
        return Finding("fail", f"{detail}, and vector loads need {MIN_ALIGNMENT}", REBUILD)
    return Finding("ok", detail)


def _run(command: list[str]) -> tuple[int, str]:
    """In a child, since an engine built for another CPU kills the process that loads it."""
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=CHILD_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return 1, f"it had not finished after {CHILD_TIMEOUT_S} s"
    return child.returncode, re.sub("(?m)^llmuxd: ", "", child.stdout)


def _last_words(code: int, output: str) -> str:
    if code < 0:
        return f"killed by a signal ({signal.strsignal(-code)})"
    return output.strip().rpartition("\n")[2]
