import re
import subprocess
import sys

from support.models import minilm_model_path


def demo(model):
    words = [sys.executable, "-m", "llmuxd.tools.demo", "--model", model, "--threads", "1"]
    return subprocess.run(words, capture_output=True, text=True)


def test_the_demo_shows_each_scene_with_its_timing(smol_model):
    minilm_model_path()
    run = demo(smol_model)
    assert run.returncode == 0, run.stderr
    _, together, follow_up, overtake, abort, route, doubt = re.split(r"\n\d\. ", run.stdout)
    assert together.count("first text after") == 3
    assert len(re.findall(r"(.)\1*", re.search(r"by app: (\w+)", together)[1])) > 3
    cached, whole = map(int, re.search(r"(\d+) of its (\d+) prompt tokens", follow_up).groups())
    assert whole / 2 < cached < whole
    assert "three" in follow_up
    assert "Paris" in overtake
    assert re.search(r"ended [\d.]+ m?s later", overtake)
    assert re.search(r"ended as 'aborted', [\d.]+ m?s", abort)
    assert "history: 0" in abort
    assert re.findall(r"-> ([\w ]+) \[score", route) == ["photo", "battery", "no action", "no action"]
    assert len(re.findall(r'-> {"flash":"(?:on|off|auto)"} \[confidence [01]\.\d\d\]', doubt)) == 2


def test_a_daemon_that_cannot_start_is_explained(tmp_path):
    run = demo(tmp_path / "missing.gguf")
    assert run.returncode == 1
    assert "missing.gguf" in run.stderr
    assert "Traceback" not in run.stderr
