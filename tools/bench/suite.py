"""Every workload by name, and a run over some of them."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench import interfaces, overhead, paging, responsiveness, scale, structured
from llmuxd.tools.bench.contender import Contender
from llmuxd.tools.bench.peers import LlamaServer, Ollama, Setting, fitted_settings, with_speculation
from llmuxd.tools.bench.process import BenchError, Skipped
from llmuxd.tools.bench.race import Race, Run, best_entries
from llmuxd.tools.bench.results import Comparison, Entry, Results, Row
from llmuxd.tools.bench.rig import Rig, announce
from llmuxd.tools.bench.side_by_side import RACES

SIDE_BY_SIDE = "side-by-side"
WORKLOADS: dict[str, dict[str, Callable[[Rig], Iterator[Row | Skipped]]]] = {
    "responsiveness": {
        "abort": responsiveness.abort,
        "deadline": responsiveness.deadline,
        "overtaking": responsiveness.overtaking,
        "bare-loop": overhead.against_bare_loop,
        "churn": responsiveness.churn,
        "status": responsiveness.status,
        "idle": responsiveness.idle,
    },
    "paging": {
        "many-sessions": paging.many_sessions,
        "named": paging.named_after_restart,
        "kill": paging.system_prompt_after_kill,
        "full-pool": paging.full_pool,
        "fork": paging.fork,
        "fragmentation": paging.fragmentation,
        "trim": paging.trimmed_window,
    },
    "structured": {
        "choose": structured.choose,
        "free-string": structured.free_string,
        "validity": structured.validity,
    },
    "interfaces": {
        "clients": interfaces.each_interface,
        "launch": interfaces.launch,
        "console": interfaces.console,
        "pure-msgpack": interfaces.pure_python_msgpack,
        "python-share": overhead.python_share,
    },
    "scale": {
        "history": scale.long_history,
        "most-sessions": scale.most_sessions,
        "large-schema": scale.large_schema,
        "full-disk": scale.full_disk_cache,
    },
}
GROUPS = {SIDE_BY_SIDE: list(RACES), **{group: list(workloads) for group, workloads in WORKLOADS.items()}}


def select(wanted: Sequence[str]) -> list[tuple[str, str]]:
    """The groups and names of the workloads that these groups and names mean; all of them for none."""
    every = [(group, name) for group, names in GROUPS.items() for name in names]
    if unknown := set(wanted).difference(*every):
        known = "; ".join(f"{group} ({', '.join(names)})" for group, names in GROUPS.items())
        raise BenchError(f"no workload is called {', '.join(sorted(unknown))}. There are: {known}")
    return [pair for pair in every if not wanted or set(pair) & set(wanted)]


class Suite:
    def __init__(self, rig: Rig, results: Results, peer: Path | None, ollama: Path | None) -> None:
        self._rig = rig
        self._results = results
        self._peer = peer
        self._ollama = ollama

    def run(self, group: str, name: str) -> None:
        with self.workload(group, name):
            if group == SIDE_BY_SIDE:
                self._compare_speculation(name, self.compare(name, RACES[name])[-1])
            else:
                self.add_rows(group, WORKLOADS[group][name](self._rig))

    @contextlib.contextmanager
    def workload(self, group: str, name: str) -> Iterator[None]:
        """One that fails is reported, and does not cost the others' results."""
        announce(f"{group}: {name}")
        started = time.monotonic()
        try:
            yield
        except Skipped as reason:
            self._results.notes.append(f"Skipped {name}: {reason}.")
        except (BenchError, LlmuxdError, OSError, ZeroDivisionError, subprocess.SubprocessError) as error:
            self._results.failures.append(f"{name}: {error}")
            announce(f"  failed: {error}")
        self._results.seconds[name] = time.monotonic() - started

    def add_rows(self, group: str, rows: Iterable[Row | Skipped]) -> None:
        for row in rows:
            if isinstance(row, Skipped):
                self._results.notes.append(f"Skipped {row}.")
            else:
                self._results.rows.setdefault(group, []).append(row)

    def compare(
        self, name: str, race: Race, adapt: Callable[[list[Setting]], list[Setting]] = list
    ) -> list[Comparison]:
        """`adapt` makes this race's settings for llama-server from those that fit the memory."""
        ours = self._own_entries(race)
        peer = self._best(name, race, self._llama_servers(adapt(self._settings)))
        ollama = self._best(name, race, [Ollama(self._ollama, self._rig)] if self._ollama else [])
        comparisons = [
            Comparison(
                each.title, each.unit, each.higher_is_better, each.must, each.aim, ours[n], peer[n], ollama[n]
            )
            for n, each in enumerate(race.measures)
        ]
        self._results.comparisons += comparisons
        return comparisons

    def _compare_speculation(self, name: str, last: Comparison) -> None:
        race = RACES[name]
        if name == "stream":
            plain = self._own_entries(race, speculate=False)[-1]
            self._results.comparisons.append(
                replace(last, title=f"{last.title}, llmuxd not speculating", ours=plain)
            )
        if name == "quoting" and self._peer:
            [speculating] = self._best(name, race, self._llama_servers(with_speculation(self._settings)))
            title = f"{last.title}, llama-server speculating too"
            self._results.comparisons.append(
                Comparison(title, last.unit, True, None, None, last.ours, speculating)
            )

    def _own_entries(self, race: Race, **options: object) -> list[Entry]:
        with self._rig.daemon(**options) as daemon:
            run = Run(race, daemon, self._rig)
            run.advance()
            return run.entries()

    def _best(self, name: str, race: Race, contenders: Sequence[Contender]) -> Sequence[Entry | None]:
        entries = best_entries(
            race, contenders, self._rig, lambda note: self._results.notes.append(f"{name}: {note}")
        )
        return entries or [None] * len(race.measures)

    def _llama_servers(self, settings: list[Setting]) -> list[LlamaServer]:
        return [LlamaServer(self._peer, self._rig, setting) for setting in settings] if self._peer else []

    @cached_property
    def _settings(self) -> list[Setting]:
        if not self._peer:
            return []
        settings = fitted_settings(self._peer, self._rig)
        self._results.notes.append(
            "llama-server was tried with: " + "; ".join(f"`{each}`" for each in settings) + "."
        )
        return settings
