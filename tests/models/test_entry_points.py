"""A model in another installed package."""

import shutil
import sys

import chex
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from tests.helpers import ROOT, install_model, manual_blocks, topic_purity
from tests.stored import make


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith(("bigram", "outside"))]:
        del sys.modules[name]


@pytest.fixture
def bigram(site):
    (site / "bigram.py").write_text(manual_blocks("adding-a-model.md", "python")[-1])
    return install_model(site, "bigram", "bigram:SPEC")


def test_the_manuals_model_trains_resumes_and_outlasts_its_package(
    bigram, corpus_file, ask, cli, stop_after, capsys
):
    command = ("train", "bigram", corpus_file, "--preset=tiny", "--dim=12", "--devices=4")
    command += ("--valid", corpus_file)
    summary = ask(*command, "--out=whole")
    [row] = ask("evaluate", "whole", "--perplexity", corpus_file)
    assert row["score"] == pytest.approx(summary["valid_perplexity"]) and row["total"] == 1500 * 13
    stop_after(50)
    assert cli(*command, "--out=broken", "--checkpoint-every=50")[0] == 130
    ask(*command, "--out=broken")
    chex.assert_trees_all_equal(*(jaxemb.load(run).vectors for run in ("whole", "broken")))
    with pytest.raises(SystemExit):
        cli("train", "--help")
    assert "bigram" in capsys.readouterr().out

    shutil.rmtree(bigram)
    model = jaxemb.load("whole")
    assert (model.info()["model"], model.dim) == ("bigram", 12) and topic_purity(model) > 0.9


def test_its_batch_must_divide_over_the_devices_before_a_run_is_made(bigram, corpus_file, tmp_path):
    with pytest.raises(JaxembError, match="6 examples does not divide over 4"):
        jaxemb.train("bigram", corpus_file, out=tmp_path / "run", batch_size=6, devices=4)
    assert not (tmp_path / "run").exists()


def test_it_is_planned_but_not_sent_to_machines_that_lack_it(bigram, corpus_file, tmp_path):
    file = tmp_path / "run.toml"
    file.write_text(f"model = 'bigram'\ncorpus = '{corpus_file}'\nout = 'gs://bucket/run'")
    assert jaxemb.plan(file, topology="v5e-4", estimate=True)["parameters"] == 2 * 42 * 64
    with pytest.raises(JaxembError, match="another package's model"):
        jaxemb.launch(file, on="tpu", dry_run=True)


@pytest.mark.parametrize(
    ("target", "message"), [("absent:SPEC", "No module named 'absent'"), ("os:sep", "no ModelSpec")]
)
def test_a_broken_entry_point_is_named_and_harms_no_other_model(site, target, message, cli):
    install_model(site, "broken", target)
    status, _, said = cli("train", "broken", "corpus.txt", "--out=run")
    assert status == 2 and message in said
    assert cli("export", make.HERE / "format-1/glove", "vectors.txt")[0] == 0


@pytest.mark.parametrize("name", make.SETTINGS)
@pytest.mark.slow
@pytest.mark.thorough
def test_a_built_in_model_needs_nothing_that_another_package_lacks(name, site, tmp_path):
    (copy := site / f"outside_{name}").mkdir()
    for file in (ROOT / "jaxemb/models" / name).glob("*.py"):
        (copy / file.name).write_text(file.read_text().replace(f"jaxemb.models.{name}", copy.name))
    install_model(site, "copy", f"{copy.name}.spec:SPEC")
    for model in (name, "copy"):
        settings = {"steps": 2, "dim": 8, "min_count": 1, "devices": 1} | make.SETTINGS[name]
        jaxemb.train(model, make.LINES, out=tmp_path / model, **settings)
    chex.assert_trees_all_equal(
        *(restore_params(Run(tmp_path / model)) for model in (name, "copy"))
    )


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("(training.DenseConfig)", "(training.DenseConfig, GrowingConfig)", "has no warm_start"),
        ("predicts_text = True", "pass", "For --valid"),
        ("scorer=", "# ", "For --valid"),
        ('jaxemb.setting(64, "length of a word\'s vector", minimum=1)', "64", "dim is no setting"),
        ("@dataclass(frozen=True, kw_only=True)", "", "dim is no setting"),
        ('params["words"],', 'params["words"].update(shape=(16, 42)),', r"shape \(16, 42\)"),
    ],
)
def test_a_mistake_in_a_spec_is_named_before_training(bigram, corpus_file, right, wrong, message):
    code = (file := bigram.with_name("bigram.py")).read_text()
    file.write_text("from jaxemb.config import GrowingConfig\n" + code.replace(right, wrong))
    with pytest.raises(JaxembError, match=message):
        jaxemb.train("bigram", corpus_file, **{"init": "run"} if "Growing" in wrong else {})
