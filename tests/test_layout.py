"""The rules of docs/design.md that a reader cannot see in any one file."""

import ast

from tests.helpers import ROOT

# A part may import only from the lines above its own.
LAYERS = [
    {"version", "errors", "batching", "task"},
    {"hosts", "topologies", "translation"},
    {"files", "parallel", "progress"},
    {"config", "text"},
    {"vectors", "nn"},
    {"contracts"},
    {"storage", "hub", "embedding", "evaluation", "generation", "labelled"},
    {"training", "polysemy"},
    {"pretraining", "tasks", "planning", "launching"},
    {"models", "comparing"},
    {"verbs"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
SOURCES = {
    path.relative_to(ROOT / "jaxemb").with_suffix("").parts: ast.parse(path.read_text())
    for path in (ROOT / "jaxemb").rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxemb"):
            yield from (f"{node.module}.{name.name}".split(".")[1:] for name in node.names)


def test_imports_point_one_way():
    for home, tree in SOURCES.items():
        for target in imports(tree):
            assert target[0] == home[0] or LEVELS[target[0]] < LEVELS[home[0]], (home, target)


def test_only_a_models_own_folder_imports_its_code():
    for home, tree in SOURCES.items():
        for target in imports(tree):
            if target[0] == "models" and len(target) > 1 and home != ("__init__",):
                assert tuple(target[:2]) == home[:2], (home, target)


def test_pmap_is_called_in_one_place():
    nodes = [(home, node) for home, tree in SOURCES.items() for node in ast.walk(tree)]
    assert [home for home, node in nodes if getattr(node, "attr", "") == "pmap"] == [("parallel",)]
