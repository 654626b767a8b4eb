"""The rules of docs/design.md that a reader cannot see in any one file."""

import ast
import graphlib
import re

from jaxemb import models
from tests.helpers import ROOT

# A part may import only from the lines above its own.
LAYERS = [
    {"version", "errors", "batching", "lazy", "root_logger", "task", "terminal"},
    {"io", "distributed", "results"},
    {"config", "progress"},
    {"tokenizers"},
    {"data", "vectors", "nn"},
    {"trained"},
    {"runs", "huggingface"},
    {"training"},
    {"inference"},
    {"retrieval"},
    {"evaluation"},
    {"finetuning"},
    {"models"},
    {"cluster"},
    {"api"},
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
    """The modules, even those imported within a function or for their types alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxemb"):
            for name in node.names:
                whole = tuple(f"{node.module}.{name.name}".split(".")[1:])
                options = (whole, (*whole, "__init__"), whole[:-1], (*whole[:-1], "__init__"))
                yield next(option for option in options if option in SOURCES)


def test_imports_point_one_way():
    for home, tree in SOURCES.items():
        for target in imports(tree):
            assert target[0] == home[0] or LEVELS[target[0]] < LEVELS[home[0]], (home, target)


def test_there_is_no_circle_of_imports():
    graph = {home: {*imports(tree)} - {home} for home, tree in SOURCES.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(SOURCES)


def test_only_a_models_own_folder_imports_its_code():
    for home, tree in SOURCES.items():
        for target in imports(tree):
            if target[0] == "models" and target[1] in models.BUILT_IN and home != ("__init__",):
                assert target[:2] == home[:2], (home, target)


def test_shared_code_compares_nothing_with_a_models_name():
    for home, tree in SOURCES.items():
        tests = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
        said = {getattr(part, "value", None) for test in tests for part in ast.walk(test)}
        # These two are also the names of file formats.
        named = said & {*models.BUILT_IN} - ({"word2vec", "glove"} if "vectors" in home else set())
        assert home[0] == "models" or not named, home


def test_pmap_is_called_in_one_place():
    nodes = [(home, node) for home, tree in SOURCES.items() for node in ast.walk(tree)]
    calls = [home for home, node in nodes if getattr(node, "attr", "") == "pmap"]
    assert calls == [("distributed", "parallel")]


def test_no_private_name_of_another_package_is_imported():
    for home, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"[. ]_[a-z]", ast.unparse(node)), home
