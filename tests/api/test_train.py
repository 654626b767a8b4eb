import gc
import json
import shutil
import tempfile

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError, models
from jaxemb.runs.directory import Run
from tests.helpers import edit_json, snapshot, subword_corpus, topic_lines


def train(corpus, out, **settings):
    return jaxemb.train("word2vec", corpus, out=out, **{"preset": "tiny", "devices": 1} | settings)


def test_an_unfinished_run_can_be_read_and_resumed_with_fewer_devices(
    corpus_file, tmp_path, stop_after, caplog
):
    stop_after(100)
    with pytest.raises(KeyboardInterrupt):
        train(corpus_file, tmp_path, devices=4, checkpoint_every=100)
    halfway = jaxemb.load(tmp_path)
    assert (len(halfway), halfway.summary, halfway.info()["finished"]) == (40, None, False)
    assert train(corpus_file, tmp_path, devices=2).summary["devices"] == 2
    assert "not finished" in caplog.text and "began on 4 devices" in caplog.text
    assert not (tmp_path / "tokens.bin").exists()


def test_another_seed_gives_other_vectors(corpus_file, finished_run):
    assert not np.allclose(
        train(corpus_file, None, seed=1).vectors, jaxemb.load(finished_run).vectors
    )


def test_a_finished_run_is_returned_untouched_wherever_its_text_now_is(
    corpus_file, run_copy, tmp_path
):
    before = snapshot(run_copy)
    for corpus in (corpus_file, shutil.copy(corpus_file, tmp_path / "moved.txt")):
        assert train(corpus, run_copy, checkpoint_every=9).summary == jaxemb.load(run_copy).summary
    assert snapshot(run_copy) == before


@pytest.mark.parametrize(
    ("corpus", "settings", "message"),
    [
        (None, {"dim": 8, "seed": 3}, "--seed was 0 and is now 3; --dim was 32 and is now 8"),
        (None, {"steps": 10}, "--steps was not given and is now 10"),
        (topic_lines(seed=1), {}, r"another corpus: 18,000 tokens from .*topics\.txt"),
        ([""], {"overwrite": True}, "no words"),
        (["a", "b"], {"overwrite": True}, "two known words"),
        (
            [f"{'ab'[n % 2]} rare{n}" for n in range(20)],
            {"overwrite": True, "min_count": 5},
            "two known words",
        ),
        (["a a a"], {"overwrite": True}, "at least two"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(
    corpus_file, run_copy, corpus, settings, message
):
    before = snapshot(run_copy)
    with pytest.raises(JaxembError, match=message):
        train(corpus or corpus_file, run_copy, **settings)
    assert snapshot(run_copy) == before


def test_overwrite_starts_again_and_keeps_the_users_own_files(corpus_file, run_copy):
    (run_copy / "notes.txt").write_text("mine")
    assert train(corpus_file, run_copy, dim=8, steps=5, overwrite=True).dim == 8
    assert Run(run_copy).saved_steps() == [5]
    assert (run_copy / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_no_run_is_left_alone(corpus_file, tmp_path):
    (tmp_path / "run.json").write_text('{"by": "another tool"}')
    with pytest.raises(JaxembError, match="not a run"):
        train(corpus_file, tmp_path, overwrite=True)
    assert len(snapshot(tmp_path)) == 1


def test_a_bad_corpus_leaves_no_folder_behind(tmp_path):
    with pytest.raises(JaxembError, match="--min-count"):
        train(["a b"], tmp_path / "runs/new", min_count=5)
    assert not list(tmp_path.iterdir())


def test_a_run_inside_its_corpus_folder_is_not_read_as_text(corpus_file, tmp_path):
    shutil.copy(corpus_file, tmp_path)
    first = train(tmp_path, tmp_path / "first", steps=5)
    second = train([tmp_path, tmp_path / "**"], tmp_path / "second", steps=5)
    assert first.words == second.words


def test_two_commands_cannot_share_a_run(corpus_file, run_copy):
    with Run(run_copy).claim(), pytest.raises(JaxembError, match="Another process"):
        train(corpus_file, run_copy)


def test_a_diverging_run_yields_no_vectors(corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxemb.training.rules.LOAD_BOUND", 0.0)
    with pytest.raises(JaxembError, match="diverged"):
        train(corpus_file, tmp_path, learning_rate=1e6)
    with pytest.raises(JaxembError, match="no checkpoint"):
        jaxemb.load(tmp_path)
    assert train(corpus_file, tmp_path, learning_rate=0.01).summary  # Nothing was there to lose.


def test_a_run_that_ends_worse_than_it_began_is_not_called_finished(
    corpus_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxemb.training.rules.LOAD_BOUND", 0.0)
    with pytest.raises(JaxembError, match=r"an untrained model has 4\.16"):
        train(corpus_file, tmp_path, learning_rate=1, steps=8, batch_size=512)
    assert not Run(tmp_path).result()


def test_too_few_steps_draw_a_warning(corpus_file, caplog):
    train(corpus_file, None, epochs=1, batch_size=100_000)
    assert "only 1 step," in caplog.text


def test_the_same_command_resumes_even_with_overwrite(
    corpus_file, run_copy, stop_after, caplog, monkeypatch
):
    settings = {"steps": 150, "checkpoint_every": 100, "overwrite": True}
    stop_after(100)
    with pytest.raises(KeyboardInterrupt):
        train(corpus_file, run_copy, **settings)
    monkeypatch.chdir(run_copy.parent)
    (run_copy.parent / "words").touch()  # It is not the tokenizer of that name.
    with caplog.at_level("INFO", "jaxemb"):
        assert train(corpus_file, run_copy, **settings).summary["steps"] == 150
    assert "Resuming from step 100" in caplog.text


def test_the_checkpoint_holds_the_same_vectors_as_the_quick_file(run_copy):
    quick = jaxemb.load(run_copy)
    (run_copy / "vectors.safetensors").write_bytes(b"")
    slow = jaxemb.load(run_copy)
    assert (slow.words, slow.info()) == (quick.words, quick.info())
    np.testing.assert_array_equal(slow.vectors, quick.vectors)


def test_a_run_without_a_folder_lasts_as_long_as_its_model(corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(JaxembError, match="no words"):
        train([""], None)
    model = train(corpus_file, None, steps=5)
    assert len(list(tmp_path.iterdir())) == 1
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_newer_format_is_refused_by_name(run_copy):
    record = json.loads((run_copy / "run.json").read_text())
    assert record["format"] == 1
    (run_copy / "run.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(JaxembError, match=r"run format 2.*Upgrade"):
        jaxemb.load(run_copy)


def test_a_model_that_was_just_trained_is_not_tuned_over_its_own_run(corpus_file, run_copy):
    model, rows = train(corpus_file, run_copy), [("cat0", "a"), ("sky0", "b")]
    with pytest.raises(JaxembError, match="the same run"):
        jaxemb.finetune(model, task="classify", train=rows, dev=rows, out=run_copy, overwrite=True)


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("setting", ["init", "tokenizer"])
def test_overwrite_resumes_only_if_its_start_has_the_same_content(
    corpus_file, tmp_path, stop_after, setting, changed
):
    def write(last):
        if setting == "init":
            start.write_text(f"cat0 1 2\nsky0 3 {last}\n")
        else:
            pieces = ["[UNK]", "cat", "car", "tea", "sky", *(f"##{n}" for n in range(last))]
            start.write_text("\n".join(pieces))

    start, run = tmp_path / "vocab.txt", Run(tmp_path / "run")
    settings = {"steps": 150, "checkpoint_every": 100, "overwrite": True, setting: start}
    write(9)
    stop_after(100)
    with pytest.raises(KeyboardInterrupt):
        train(corpus_file, run.path, **settings)
    before = run.record().id
    write(8 if changed else 9)
    train(corpus_file, run.path, **settings)
    assert (run.record().id != before) == changed


def test_the_names_of_a_tables_columns_are_not_taken_for_texts(finished_run):
    import pandas as pd

    model, frame = jaxemb.load(finished_run), pd.DataFrame({"cat0": ["cat0 cat1", "sky0"]})
    for use in (model.embed, lambda t: model.senses("cat0", t), lambda t: train(t, None)):
        with pytest.raises(JaxembError, match="Pass one column"):
            use(frame)
    assert len(model.embed(frame["cat0"])) == 2


def test_info_names_the_tokenizer_that_was_used(corpus_file):
    model = train([line.split() for line in corpus_file.read_text().splitlines()], None)
    assert model.info()["config"]["tokenizer"] == "whitespace"


def test_a_config_file_for_launch_is_pointed_there(corpus_file, tmp_path):
    (file := tmp_path / "run.toml").write_text('model = "word2vec"\ndim = 8\n')
    with pytest.raises(JaxembError, match="jaxemb launch"):
        train(corpus_file, None, config=file)


def test_a_wrong_setting_is_refused_before_the_corpus_is_used_up(finished_run):
    lines = iter(topic_lines(50))
    for settings in ({"devices": 99}, {"init": finished_run, "dim": 7}):
        with pytest.raises(JaxembError, match=r"--devices|--dim"):
            train(lines, None, **settings)
    assert len(list(lines)) > 40  # The first ones are looked at.


def test_a_stopped_run_keeps_its_settings_when_a_default_or_the_platform_changes(
    corpus_file, tmp_path, stop_after, caplog, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = {"steps": 150, "checkpoint_every": 100, "devices": None}
    stop_after(100)
    with pytest.raises(KeyboardInterrupt):
        train(corpus_file, None, **settings)
    [out] = tmp_path.iterdir()
    assert f"pass out={str(out)!r}" in caplog.text
    record = Run(out).record()
    earlier = {name: getattr(record, name) | {"window": 3} for name in ("requested", "config")}
    edit_json(out / "run.json", platform="gpu", **earlier)
    with pytest.raises(JaxembError, match="--window was 3 and is now 5"):
        train(corpus_file, out, window=5, **settings)
    assert train(corpus_file, out, **settings).info()["config"]["window"] == 3
    assert "began on a GPU, and JAX now has a CPU" in caplog.text


def test_an_export_of_pieces_warns_that_it_lacks_their_tokenizer(corpus_file, tmp_path, caplog):
    train(corpus_file, None, tokenizer="bpe", steps=1).export(tmp_path / "pieces.txt")
    assert "but not their tokenizer" in caplog.text


@pytest.mark.parametrize("model", sorted({*models.names()} - {"retriever"}))  # It lowers its own.
def test_a_batch_far_larger_than_the_corpus_is_refused(model):
    with pytest.raises(JaxembError, match="--batch-size 100,000 is far more than"):
        jaxemb.train(model, topic_lines(30), preset="tiny", batch_size=100_000, devices=1)


def test_a_learnt_wordpiece_keeps_marks_that_tell_words_apart(tmp_path):
    words = ["かき", "かぎ", "कल", "कुल", "resume", "résumé", "istanbul"]
    subwords = subword_corpus(tmp_path, "bert", [" ".join(words)] * 9)[1].vocabulary.subwords
    assert len({*map(tuple, subwords.ids(words))}) == len(words)
    assert subwords.ids(["Re\u0301sume\u0301", "İstanbul"]) == subwords.ids(words[-2:])
