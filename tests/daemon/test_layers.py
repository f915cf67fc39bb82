"""The daemon's parts depend on each other in one direction only."""

import ast
import graphlib
from pathlib import Path

DAEMON = Path(__file__).parents[2] / "daemon"
LAYERS = """
    common config memory storage runtime decoding conversation retrieval observe server service main __main__
"""


def imports():
    graph = {}
    for path in DAEMON.rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {
            node.module.removeprefix("llmuxd.daemon.") for node in nodes if "llmuxd.daemon." in node.module
        }
        graph[".".join(path.relative_to(DAEMON).with_suffix("").parts)] = names
    del graph["__init__"]
    return graph


def test_a_package_imports_only_those_below_it():
    def layer(module):
        return LAYERS.split().index(module.partition(".")[0])

    assert [
        (module, name) for module, names in imports().items() for name in names if layer(name) > layer(module)
    ] == []


def test_no_modules_or_packages_import_each_other():
    modules, packages = imports(), {}
    for module, names in modules.items():
        package = module.rpartition(".")[0] or module
        others = {name.rpartition(".")[0] or name for name in names}
        packages.setdefault(package, set()).update(others - {package})
    for graph in (modules, packages):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)
