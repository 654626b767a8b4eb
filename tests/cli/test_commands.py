import json

import numpy as np
import pytest

from tests.helpers import ROOT


def test_train_reports_and_says_when_it_is_already_done(cli, ask, corpus_file):
    command = ("train", "word2vec", corpus_file, "--preset=tiny", corpus_file, "--out", "run")
    summary = ask(*command, "--steps", 50)
    assert summary.keys() == {"steps", "loss", "seconds", "tokens_per_second", "devices"}
    assert (summary["steps"], summary["devices"]) == (50, 4)
    assert ask("info", "run")["config"]["dim"] == 32
    status, out, err = cli(*command, "--steps", 50, "--json")
    assert (status, json.loads(out)) == (0, summary)
    assert "already finished" in err


def test_queries_give_the_promised_keys(ask, finished_run):
    assert ask("info", finished_run).items() >= {"model": "word2vec", "vocab_size": 40}.items()
    for found in (
        ask("neighbors", finished_run, "cat0"),
        ask("analogy", finished_run, "car0", "car1", "cat0"),
    ):
        assert [list(row) for row in found] == [["word", "score"]] * 10
    nearest = ask("neighbors", finished_run, "cat0", "--top", 1)[0]
    assert ask("similarity", finished_run, "cat0", nearest["word"]) == {
        "score": pytest.approx(nearest["score"])
    }


def test_export_embed_and_evaluate(cli, ask, finished_run, tmp_path):
    (tmp_path / "pairs").write_text("cat0 cat1 9\ncat0 sky0 1\n")
    (tmp_path / "questions").write_text(": unknown\nw x y z\n")
    ask("export", finished_run, "v", "--format", "word2vec-binary")
    ask("embed", "v", "pairs", "--out", "e", "--layer", "all")
    assert np.load("e")["embeddings"].shape == (2, 1, 32)
    command = ("evaluate", "v", "--similarity", "pairs", "--analogy", "questions")
    rows = [
        (row["file"], row["metric"], row["score"], row["covered"], row["total"])
        for row in ask(*command)
    ]
    assert rows == [
        ("pairs", "spearman", pytest.approx(1), 2, 2),
        ("questions", "accuracy", None, 0, 1),
    ]
    assert cli(*command)[1].split("\n")[3].split() == ["undefined", "0/1", "unknown"]


def test_a_language_model_scores_and_continues_text(ask, corpus_file):
    train = ("train", "nnlm", corpus_file, "--preset=tiny", "--steps=30", "--devices=1")
    summary = ask(*train, "--valid", corpus_file, "--out", "run")
    rows = ask("evaluate", "run", "--perplexity", corpus_file, "--perplexity", corpus_file)
    score = pytest.approx(summary["valid_perplexity"], rel=1e-5)
    counts = {"covered": 19_500, "total": 19_500}
    assert rows == [{"file": str(corpus_file), "metric": "perplexity", "score": score} | counts] * 2
    [(key, text)] = ask("generate", "run", "cat0", "--max-tokens", 3, "--top-k", 5).items()
    assert key == "text" and 1 <= len(text.split()) <= 3


def test_ratios_that_are_undefined_are_null(cli, ask, corpus_file):
    ask("train", "glove", corpus_file, "--preset=tiny", "--steps=5", "--devices=1", "--out", "run")
    command = ("ratios", "run", "Cat0", "car0", "cat1", "car1")
    rows = ask(*command)
    assert [(row["word"], row["counts"]["ratio"]) for row in rows] == [("cat1", None), ("car1", 0)]
    assert cli(*command)[1].split("\n")[3].split()[1:3] == ["0", "-"]


def test_words_from_a_file_stay_text(cli, ask, tmp_path):
    (tmp_path / "v").write_text("-- 1 0\n\x1b[2Jevil 1 1\nnil 0 0\n")
    assert "\\x1b[2Jevil" in cli("neighbors", "v", "--", "--")[1]
    assert ask("similarity", "v", "nil", "nil") == {"score": None}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train word2vek a.txt --dim 3 --out run", "Did you mean word2vec?"),
        ("train word2vec a.txt --ot run", "Did you mean --out?"),
        ("train word2vec a.txt --out run --min_count=3", "Did you mean --min-count?"),
        ("train word2vec a.txt --out run --dim big", "--dim: invalid int value: 'big'"),
        ("train word2vec a.txt --out run --encoding klingon", "Unknown --encoding"),
        ("train word2vec a.txt", "--out"),
        ("train word2vec a.txt --out run", "No such file or folder: a.txt"),
        ("train word2vec a.txt --out s3://bucket/run", "is a URL"),
        ("train word2vec CORPUS --out run --devices 5", "JAX has only 4"),
        ("train word2vec a.txt --out run --lr 1", "Did you mean --learning-rate?"),
        ("export RUN - --format glove", "standard output"),
        ("info nothing", "Cannot read nothing: No such file"),
        ("info .", "not a run"),
        ("neighbors RUN cta0", "Near spellings: "),
        ("neighbors RUN cat0 --top 0", "--top must be at least 1"),
        ("evaluate RUN", "Give --similarity, --analogy, --wic, --sts, --perplexity"),
        ("export RUN v --format word2vec-bin", "Did you mean word2vec-binary?"),
        ("evaluate RUN --perplexity CORPUS", "needs elmo, gpt or nnlm, and this is word2vec"),
        ("generate RUN cat0", "generate needs gpt or nnlm"),
        ("fill-mask RUN [MASK]", "fill-mask needs bert"),
        ("export RUN out --format hf", "--format hf needs bert or gpt"),
        ("info google-bert/bert-base-uncased", "write hf:google-bert/bert-base-uncased"),
        ("info hf:a/b/c", "no name on the Hugging Face Hub"),
        ("generate RUN cat0 --top-p 2", "--top-p must be at most 1"),
        ("generate RUN cat0 --beams 2 --top-k 3", "does not sample"),
        ("ratios RUN cat0 car0 cat1", "ratios needs glove"),
        ("train nnlm CORPUS --out run --valid a.txt", "No such file or folder: a.txt"),
        ("train nnlm CORPUS --out run --dropout 1", "--dropout must be below 1"),
        ("embed RUN CORPUS --out e.npz --pool cls", "BERT"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(
    cli, finished_run, corpus_file, tmp_path, words, message
):
    places = {"RUN": finished_run, "CORPUS": corpus_file}
    status, out, err = cli(*(places.get(word, word) for word in words.split()))
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --init glove word2vec corpus.txt --out run", "Put the model's name first"),
        ("evaluate RUN --stride 4", "--stride is for --perplexity"),
        ("align RUN RUN --format npz", "--format is that of --out"),
        ("generate RUN a --beams 1024 --max-tokens 2000", "--beams times --max-tokens"),
        ("train nnlm a --out run --init RUN --freeze --split-state", "Leave out --split-state"),
        ("train word2vec TEXT --out run --streams 3 --batch-size 128", "does not divide"),
    ],
)
def test_options_that_cannot_work_are_refused(words, message, cli, finished_run, corpus_file):
    names = {"RUN": finished_run, "TEXT": corpus_file}
    status, _, err = cli(*(names.get(word, word) for word in words.split()))
    assert status == 2 and message in err


def test_the_files_after_one_flag_are_one_corpus_and_an_unable_model_gets_a_blank(ask, tmp_path):
    stored, (a, b) = ROOT / "tests/stored/format-1", (tmp_path / "a", tmp_path / "b")
    a.write_text("the cat sat\n")
    b.write_text("a dog\n")
    rows = ask("evaluate", stored / "nnlm", "--perplexity", a, b, "--perplexity", b)
    assert [row["total"] for row in rows] == [7, 3]
    ask("export", stored / "elmo", "elmo", "--format", "elmo")
    able, unable = ask("compare", stored / "nnlm", "elmo", "--perplexity", a, b).values()
    assert (able[0]["score"], unable[0]["score"]) == (rows[0]["score"], None)
