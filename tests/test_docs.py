"""The manual's examples run as they are written, on made-up files and with tiny settings."""

import functools
import re
import shlex
import shutil
import struct
import sys
import tomllib
from pathlib import Path

import pytest

import jaxemb
from experiments.benchmarks import chart
from jaxemb import models
from jaxemb.cli.main import parse_args
from jaxemb.config import read_settings
from jaxemb.io import hub
from tests.helpers import ROOT, install_model, manual_blocks
from tests.stored import make

PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
# The first needs real corpora, and the second has the commands of README.md.
ONLY_PARSED = ("benchmarks.md", "README.zh.md")

TEXT = "the king is a man\nthe woman of the bank\n\nice steam solid gas water fashion\n" * 20
LABELLED = "text\tlabel\n" + "".join(
    f"king {'a ' * n}\tyes\nbank {'of ' * n}\tno\n" for n in range(9)
)
WIC = "bank\tN\t1-1\tthe bank\ta bank\tT\nman\tN\t1-1\tthe man\ta man\tF\n" * 10
DOCUMENTS = "".join(
    f'{{"_id": "d{n}", "text": "{line}"}}\n' for n, line in enumerate(TEXT.splitlines())
)
CORPORA = "corpus train valid test texts new sessions walks"
FILES = {
    **{f"{name}.txt": TEXT for name in CORPORA.split()},
    "reviews.tsv": LABELLED,
    **{f"{name}.conll": "Ada B-PER\nleft O\n\n" * 9 for name in ("train", "dev")},
    **dict.fromkeys(("WiC_dataset/dev.data.txt", "dev.zh-zh.data"), WIC),
    "cc.zh.300.bin": "king" + " 0.5" * 8,
    "wordsim353.tsv": "king\tman\t9\nking\tice\t1\nice\twater\t7\n",
    "questions-words.txt": ": all\nman woman king bank\n",
    **dict.fromkeys(("corpus.jsonl", "scifact/corpus.jsonl"), DOCUMENTS),
    "scifact/queries.jsonl": '{"_id": "q", "text": "the king"}\n',
    **{f"scifact/qrels/{split}.tsv": "q\td0\t1\nq\td1\t1\n" for split in ("train", "test")},
    "stsb.csv": "the king,a man,4\nthe bank,ice,1\nsolid water,ice,5\n",
    "held-out.txt": "".join(f"the king is a man of {n} ice\n" for n in range(30)),
    **dict.fromkeys(("tickets.csv", "inbox.csv"), LABELLED.replace("\t", ",")),
    "vocab.txt": "ice 9\nsteam 9\n",
    **{
        name: (ROOT / name).read_text("utf-8")
        for name in ("experiments/senses/bank.txt", "experiments/senses/apple.txt")
    },
}
TINY = {"steps": 2, "devices": 1}


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jaxemb ")]


def examples(page):
    """Each command's words and each Python block, in the order in which a reader meets them."""
    blocks = re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", PAGES[page].read_text("utf-8"))
    # tests/training/test_fitting.py runs the kit's scripts, and checks what they learn.
    blocks = [one for one in blocks if (page, one[0]) != ("adding-a-model.md", "python")]
    return [x for kind, text in blocks for x in (commands(text) if kind == "sh" else [text])]


def tiny_settings(model):
    shape = {
        name: value for name, value in make.SETTINGS.get(model, {}).items() if name != "subwords"
    }
    return TINY | {"dim": 8} | shape | ({"context": 48} if "heads" in shape else {})


def made_tiny(words):
    if words[0] == "train":
        at = words.index("--epochs") if "--epochs" in words else len(words)
        words = words[:at] + words[at + 2 :]  # The tiny settings give --steps.
        settings = TINY | {"batch_size": 4} if "hf:" in " ".join(words) else tiny_settings(words[1])
        return [
            *words,
            *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()),
        ]
    more = {
        "finetune": ["--steps=2", "--devices=1"],
        "launch": ["--dry-run"],
        "plan": ["--estimate", "--topology=v5e-4"],
    }
    if "--layer" in words and "all" not in words:  # The stand-ins are shallow.
        words[words.index("--layer") + 1] = "1"
    return [*words, *more.get(words[0], ())]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """For the published models, and for the runs that a page takes for granted."""
    folder = tmp_path_factory.mktemp("stand-ins")
    for name in ("bert", "gpt", "word2vec"):
        model = jaxemb.train(name, TEXT.splitlines(), out=folder / name, **tiny_settings(name))
        if name != "word2vec":
            model.export(folder / f"hf-{name}", "hf")
    return folder


@pytest.fixture
def desk(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")
    Path("cooccurrence.bin").write_bytes(struct.pack("<iidiid", 1, 2, 5.0, 2, 1, 5.0))
    Path("run.toml").write_text(manual_blocks("scaling.md", "toml")[0])
    folders = {True: stand_ins / "hf-gpt", False: stand_ins / "hf-bert"}
    monkeypatch.setattr(hub, "fetch", lambda name, patterns: folders["gpt" in name])

    def provide(words):
        for before, word in zip(["", *words], words, strict=False):
            if word.startswith("runs/") and before != "--out" and not Path(word).exists():
                shutil.copytree(stand_ins / "word2vec", word)

    return provide


@pytest.fixture
def seventh_model(tmp_path, monkeypatch):
    (tmp_path / "bigram.py").write_text(manual_blocks("adding-a-model.md", "python")[-1])
    [project] = map(tomllib.loads, manual_blocks("adding-a-model.md", "toml"))
    [entry] = project["project"]["entry-points"][models.ENTRY_POINTS].items()
    install_model(tmp_path, *entry)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("bigram", None)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
@pytest.mark.slow
def test_the_examples_run(page, request, cli, monkeypatch):
    if page in ONLY_PARSED:
        assert all(parse_args(words).command == words[0] for words in examples(page))
        return
    provide, names, train = request.getfixturevalue("desk"), {}, jaxemb.train
    if page == "adding-a-model.md":
        request.getfixturevalue("seventh_model")
    for example in examples(page):
        if isinstance(example, str):
            with monkeypatch.context() as patch:
                patch.setattr(jaxemb, "train", functools.partial(train, **TINY), raising=False)
                exec(example, names)
            continue
        provide(words := made_tiny(example))
        status, out, err = cli(*words)
        assert status == 0 and out, (words, err)


def test_the_config_file_has_settings(tmp_path):
    (file := tmp_path / "a.toml").write_text(*manual_blocks("training.md", "toml"))
    assert read_settings(jaxemb.Word2VecConfig, {}, file=file)[0].dim == 300


def test_the_two_readmes_have_the_same_examples_and_links():
    def parts(page):
        text = re.sub(r" +# .*", "", PAGES[page].read_text("utf-8"))
        return re.findall(r"(?s)```.*?```|\]\((?!README).*?\)", text)

    assert parts("README.md") == parts("README.zh.md")


def test_the_chart_shows_the_benchmarks_figures():
    drawn = (ROOT / "docs/chart.svg").read_text("utf-8")
    for bar in chart.bars():
        assert all(f"<!-- {text} -->" in drawn for text in (f"{bar.speed_up}x", bar.quality))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = PAGES[page].read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
    for path in re.findall(r"`([\w/]+/\w+\.py)`", text):
        assert (ROOT / path).exists() or (ROOT / "jaxemb" / path).exists(), path
