import dataclasses
import shutil
from pathlib import Path

import pytest

import jaxemb
from jaxemb import models
from jaxemb.cli.main import parse_args
from jaxemb.cluster.config import LaunchOptions
from jaxemb.distributed.topologies import topology_named
from jaxemb.finetuning.config import FinetuneConfig
from tests.cluster.world import write_config


def test_no_option_has_the_name_of_a_setting():
    ours = {field.name for field in dataclasses.fields(LaunchOptions)}
    for config_type in (FinetuneConfig, *map(models.config_type, models.names())):
        assert not ours & {field.name for field in dataclasses.fields(config_type)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--on local"),
        (["--on=slurm", "--account=a\n#SBATCH --uid=0"], "--account must be one line"),
        (["--on=slurm", "--time=1h"], "Give minutes"),
        (["--on=slurm", "--action=delete"], "--action stop"),
        (["--on=local", "--action=status"], "foreground"),
        (["--on=tpu", "--name=--help"], "lower-case letters"),
        (["--on=tpu", "--name=me@host:x"], "lower-case letters"),
        (["--on=tpu", "--zone="], "--zone must be one line"),
        (["--on=tpu", "--topology=v5e-9"], "Unknown --topology"),
        (["--on=tpu", "--topology=v5e-16"], "4 hosts of a v5e-16 share no disk"),
        (["--on=tpu", "--out=gs://"], "gs://BUCKET/PATH"),
        (["--on=tpu", "--corpus=missing.txt"], "No such file"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(world, cli, words, message):
    status, _, err = cli("launch", "c.toml", *words)
    assert status == 2 and message in err
    assert not world.calls() and not world.starts()


@pytest.mark.parametrize(("place", "tool"), [("tpu", "gcloud"), ("slurm", "squeue")])
def test_only_a_dry_run_does_without_the_tools(world, cli, monkeypatch, place, tool):
    monkeypatch.setenv("PATH", "")
    status, out, _ = cli("launch", "c.toml", "--on", place, "--dry-run")
    assert status == 0 and f"\n{tool} " in out
    status, _, err = cli("launch", "c.toml", "--on", place)
    assert status == 2 and f"{tool} is not on PATH" in err


def test_a_slice_is_named_by_where_out_is_and_whose(world, monkeypatch):
    def name(out, file=None):
        return jaxemb.launch(file or config, on="tpu", out=out, dry_run=True)["name"]

    config = Path("c.toml").absolute()
    folder, bucket = name("runs/bert"), name("gs://b/bert")
    assert folder == name("./runs/bert/") == name("x/../runs/bert")
    monkeypatch.chdir("world")
    assert name("runs/bert") == folder  # Or a `delete` from here would miss the slice.
    assert name("runs/bert", shutil.copy(config, ".")) != folder
    monkeypatch.setenv("HOME", "/home/another")
    assert name("runs/bert") != folder and name("gs://b//bert/") == bucket


def test_a_report_has_the_same_keys_everywhere(world):
    keys = """on out dry_run state started result error name slice_state job job_state script log
        restarts preemptions logs notes commands files"""
    asked = [{"on": on, "action": "status"} for on in ("tpu", "slurm")]
    for options in (*asked, {"on": "local"}, {"on": "slurm", "dry_run": True}):
        assert jaxemb.launch("c.toml", **options).keys() == {*keys.split()}


def test_fine_tuning_is_given_the_encoding_of_its_source(world):
    files = {"model": "m.vec", "train": "t.tsv", "dev": "d.tsv", "corpus": None}
    write_config(task="classify", source_encoding="gbk", **files)
    [command] = jaxemb.launch("c.toml", on="local", dry_run=True)["commands"]
    assert parse_args(command[3:]).source_encoding == "gbk"


@pytest.mark.parametrize(
    ("name", "cloud_name", "chips", "hosts"),
    [
        ("v5e-8", "v5litepod-8", 8, 1),
        ("v6e-16", "v6e-16", 16, 4),
        ("v5p-8", "v5p-8", 4, 1),
        ("v5p-64", "v5p-64", 32, 8),
    ],
)
def test_slices_are_as_in_googles_tables(name, cloud_name, chips, hosts):
    found = topology_named(name)
    assert (found.accelerator_type, found.chips, found.hosts) == (cloud_name, chips, hosts)
