"""What a person sees: bars, notices, and lines that fit the terminal."""

import io
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jaxemb import terminal
from jaxemb.cli import display
from jaxemb.errors import plural
from jaxemb.progress import LineHandler, Meter, logging_to, with_notices
from tests.helpers import environment

log = logging.getLogger("jaxemb.test")
CHINESE = "这家酒店的房间很干净" * 20


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def visible(text):
    """The lines that are left once carriage returns have had their effect."""
    lines = []
    for written in text.split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return lines


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_nested_meters_share_a_line_and_warnings_stay_above_it(kind, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    with logging_to(LineHandler()), Meter("predicting") as outer:
        outer.update(8, "8 rows")
        with Meter("encoding", total=4) as inner:
            inner.update(1, "1 text")
            log.warning("A row is bad.")
            assert visible(stream.getvalue())[-1] == "predicting, 8 rows, encoding 25%"
    assert visible(stream.getvalue()) == ["jaxemb: warning: A row is bad.", ""]
    with Meter("next"):
        assert visible(stream.getvalue())[-1] == "next"


@with_notices
def work(*, progress=True):
    log.info("A notice.")
    log.warning("A warning.")


def test_notices_show_with_progress_and_nothing_shows_twice(capsys, caplog):
    work()
    assert (capsys.readouterr().err, caplog.messages) == ("A notice.\n", ["A warning."])
    work(progress=False)
    assert capsys.readouterr().err == ""
    for name, level, wanted in [(None, "INFO", 2), ("jaxemb", "INFO", 2), ("jaxemb", "ERROR", 0)]:
        caplog.clear()
        with caplog.at_level(level, name):
            work()
        assert (capsys.readouterr().err, len(caplog.messages)) == ("", wanted)


@pytest.mark.slow
def test_training_leaves_a_programs_logging_for_it_to_set_up(tmp_path):
    program = (
        "import jaxemb, logging;"
        "jaxemb.train('word2vec', ['a b c d'] * 50, out='run', dim=4, epochs=1);"
        "jaxemb.load('run').flax(); print(logging.root.handlers)"
    )
    options = {"cwd": tmp_path, "env": environment(), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", program], **options)
    assert done.stdout == "[]\n" and "jaxemb: warning: Training took only" in done.stderr


@pytest.mark.parametrize(("count", "wanted"), [(0, "0 rows"), (1, "1 row"), (2000, "2,000 rows")])
def test_a_noun_agrees_with_its_count(count, wanted):
    assert plural(count, "row") == wanted


@pytest.mark.parametrize("text", [CHINESE, "the room was clean " * 20])
def test_hits_and_senses_fill_one_line_each(text, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    hits = [SimpleNamespace(id=id_, score=0.5, passage=text) for id_ in ("1", "文档二")]
    uses = [
        {"sentence": f"{text[:at]}BANK{text[at:]}", "start": at, "end": at + 4, "index": index}
        | {"group": 0, "score": 0.5}
        for index, at in enumerate((0, 100, len(text)))
    ]
    senses = display.senses(uses)[1:]
    assert {*map(terminal.width, display.hits(hits) + senses)} <= {78, 79, 80}
    assert ["BANK" in line for line in senses] == [True] * 3
