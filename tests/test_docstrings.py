"""Every public name is documented, and its example runs.

An example may use `jaxemb` and the names that `given` makes. Any output that it shows is checked.
"""

import dataclasses
import doctest
import functools
import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest

import jaxemb
from jaxemb.io import hub
from tests.stored.make import HERE

STORED = HERE / "format-1"
TEXT = "the king is a man\nthe queen is a woman\nthe river bank\nice steam solid gas water\n" * 20
LABELLED = "text\tlabel\n" + "".join(
    f"king {'a ' * n}\tpet\nbank {'is ' * n}\tother\n" for n in range(9)
)
FILES = {
    **dict.fromkeys(("corpus.txt", "valid.txt", "texts.txt"), TEXT),
    **dict.fromkeys(("train.tsv", "test.tsv"), LABELLED),
    "wordsim353.tsv": "king\tman\t9\nking\tice\t1\nice\twater\t7\n",
    "run.toml": 'model = "word2vec"\ncorpus = "corpus.txt"\nout = "runs/mine"\npreset = "tiny"\n',
}
TINY = {"steps": 2, "devices": 1}
OF_FLAX = ("setup", "parent", "name")


def function_of(member):
    """What lies under a property, a class method, or Flax's wrapper of either."""
    for name in ("wrapped", "fget", "func", "__func__"):
        member = getattr(member, name, member)
    return member


def public_members(kind):
    """With those that it inherits from our own classes. Sphinx too leaves out `:meta private:`."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("jaxemb.")]
    found = {name: function_of(one) for base in ours for name, one in vars(base).items()}
    return {
        name: one
        for name, one in found.items()
        if inspect.isfunction(one) and inspect.unwrap(one).__module__.startswith("jaxemb.")
        if (name == "__call__" or not name.startswith("_")) and name not in OF_FLAX
        if ":meta private:" not in (one.__doc__ or "")
        if name not in getattr(kind, "__dataclass_fields__", ())  # A field's default.
    }


def public_names():
    found = {}
    for package in (jaxemb, jaxemb.data, jaxemb.training):
        for name in {*package.__all__} - {"__version__"}:
            found[f"{package.__name__}.{name}"] = thing = getattr(package, name)
            # A config's methods are for the models' own code, and its settings are its interface.
            if inspect.isclass(thing) and not settings_of(thing):
                members = public_members(thing).items()
                found |= {f"{package.__name__}.{name}.{own}": one for own, one in members}
    return dict(sorted(found.items()))


def settings_of(thing):
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    return {field.name for field in fields if field.metadata.get("help")}


def parameters_of(thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if is_error or inspect.ismodule(thing) or thing is jaxemb.Model:  # Only `load` makes a Model.
        return set()
    return {*inspect.signature(thing).parameters} - {"self", "cls", *OF_FLAX} - settings_of(thing)


def faults(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    prose = re.split(r"(?m)^Examples?:$", text)[0]
    found = [] if prose.strip() else ["no docstring"]
    found += [] if doctest.DocTestParser().get_examples(text) else ["no example"]
    for name in sorted(parameters_of(thing)):
        if not re.search(rf"(?m)^ +\**{name}:|`{name}\b", prose):
            found.append(f"nothing on {name}")
    return found


PUBLIC = public_names()


def test_every_public_name_is_documented():
    assert {"jaxemb.Model.neighbors", "jaxemb.Model.dim", "jaxemb.GPT.from_config"} <= PUBLIC.keys()
    assert {name: found for name, thing in PUBLIC.items() if (found := faults(thing))} == {}


def test_what_a_docstring_lacks_is_noticed():
    def scale(vector, by):
        """Scales `vector` by a number."""

    assert faults(scale) == ["no example", "nothing on by"]
    assert faults(lambda: None) == ["no docstring", "no example"]


class ShownOutput(doctest.OutputChecker):
    """An example shows no output where that would depend on the user's model."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def made_tiny(verb):
    def tiny(*arguments, **settings):
        return verb(*arguments, **settings | TINY | {"epochs": None})

    return tiny


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("given"), TEXT.splitlines()
    model = jaxemb.train("word2vec", lines, out=folder / "w2v", **TINY)
    runs = {"gpt": "gpt", "bert": "bert", "classifier": "tuned-bert"}
    names = {name: jaxemb.load(STORED / run) for name, run in runs.items()}
    names["bert"].export(folder / "published", "hf")
    index = jaxemb.index(model, lines, out=folder / "index")
    return folder, names | {"jaxemb": jaxemb, "model": model, "index": index}


@pytest.fixture
def names(given, tmp_path, monkeypatch):
    folder, names = given
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text, "utf-8")
    shutil.copytree(folder / "w2v", "runs/w2v")
    shutil.copytree(folder / "index", "my-index")
    monkeypatch.setattr(hub, "fetch", lambda name, patterns: folder / "published")
    demo = importlib.import_module("jaxemb.api.demo")
    monkeypatch.setattr(demo, "_paragraphs", functools.partial(paragraphs_on, TEXT))
    for module, verb in ((jaxemb, "train"), (jaxemb, "finetune"), (demo, "train")):
        monkeypatch.setitem(vars(module), verb, made_tiny(getattr(module, verb)))
    return names


def paragraphs_on(text, package):
    words = f"{' '.join(text.split()[:18])} kings queens rivers banks"
    return [f"{package} {n} {words} {words}" for n in range(12)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jaxemb", *PUBLIC])
def test_the_example_runs(name, names):
    text, report = inspect.cleandoc(PUBLIC.get(name, jaxemb).__doc__ or ""), []
    example = doctest.DocTestParser().get_doctest(text, dict(names), name, None, None)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.FAIL_FAST
    runner = doctest.DocTestRunner(ShownOutput(), verbose=False, optionflags=flags)
    failed, attempted = runner.run(example, out=report.append)
    assert attempted and not failed, "".join(report)
