"""The side-by-side figures as a picture: one small bar chart for each."""

import math
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from llmuxd.tools.bench.report import number
from llmuxd.tools.bench.results import Results

_COLOURS = {"llmuxd": "#1f6fb2", "llama-server": "#8c8c8c", "Ollama": "#c9c9c9"}


def draw_chart(results: Results, path: Path) -> None:
    rows = math.ceil(len(results.comparisons) / 2)
    figure = Figure(figsize=(10, 0.5 + 1.3 * rows), layout="constrained")
    setup = results.setup
    figure.suptitle(f"{setup['model']}, {setup['memory']}, threads: {setup['threads']}", parse_math=False)
    for position, each in enumerate(results.comparisons, 1):
        axes = figure.add_subplot(rows, 2, position)
        entries = [entry for entry in (each.ours, each.peer, each.ollama) if entry]
        names = [entry.contender for entry in entries]
        bars = axes.barh(names, [entry.value for entry in entries], color=[_COLOURS[name] for name in names])
        labels = [
            f"{number(entry.value)} {each.unit}{'' if entry.within_memory else ' (over budget)'}"
            for entry in entries
        ]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        better = "higher" if each.higher_is_better else "lower"
        axes.set_title(textwrap.fill(f"{each.title} ({better} is better)", 64), fontsize=9, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.5)
        axes.set_xticks([])
        axes.tick_params(length=0, labelsize=8)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=120)
