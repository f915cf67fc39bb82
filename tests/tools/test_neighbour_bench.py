import subprocess
import sys

from llmuxd.tools.soak.tiny_models import write_tiny_model


def test_every_figure_is_printed_beside_the_fixed_counts(tmp_path):
    write_tiny_model(tmp_path / "tiny.gguf", "llama", context=32_768)
    arguments = ["--model=tiny.gguf", "--threads=1", "--repeat=1", "--scale=0.05", "--cpu-percent=50"]
    command = [sys.executable, "-m", "llmuxd.tools.bench.neighbour", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()]
    figures = {title: cells for title, *cells in rows}
    assert ["median", "fixed at 1", "llmuxd", "over the best fixed"] in rows
    assert len(figures["beside it: decode, tokens/s"]) == 3
    assert float(figures["decode: CPU, %"][0]) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.gguf"]
