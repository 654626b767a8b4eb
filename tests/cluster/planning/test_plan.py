"""`plan`, and what it reads off a program. Only one test needs the TPU's compiler."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import jaxemb
from jaxemb import JaxembError, models
from jaxemb.api.plan import planned_job
from jaxemb.cluster.config import read_experiment
from jaxemb.cluster.planning import targets
from jaxemb.cluster.planning.cost import Cost, compiled_cost, trace_step
from jaxemb.cluster.planning.programs import peak_bytes, product_flops, work_per_step
from jaxemb.cluster.planning.targets import hardware_of
from jaxemb.distributed import parallel, topologies
from tests.helpers import ROOT, environment
from tests.stored.make import HERE, LABELLED

V5E = topologies.topology_named("v5e-4")


@pytest.fixture
def config(tmp_path, corpus_file):
    def write(model, **settings):
        table = {"model": model, "corpus": str(corpus_file), "out": "run", "topology": "v5e-4"}
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in (table | settings).items())
        (path := tmp_path / f"{model}.toml").write_text("".join(lines))
        return path

    return write


def job_of(path, devices=4):
    found = read_experiment(path, {})
    return planned_job(found.model, found.config, found.inputs["corpus"], hardware_of(V5E, devices))


def test_flops_count_each_turn_of_a_loop_and_nothing_unused():
    def program(x, kernel):
        x @ x.T
        x = jax.lax.scan(lambda x, _: (x @ jnp.ones((5, 5)), None), x, length=7)[0]
        return jax.lax.conv(x[None], kernel, (1,), "VALID")

    traced = jax.make_jaxpr(program)(jnp.ones((3, 5)), jnp.ones((4, 3, 2)))
    assert product_flops(traced) == 2 * (7 * 3 * 5 * 5 + 4 * 4 * 3 * 2)


def test_the_guess_at_memory_follows_what_is_kept_for_the_gradient():
    def peak(layer):
        def loss(weights, x):
            for one in weights:
                x = layer(x, one)
            return x.sum()

        arguments = ([jnp.ones((4, 4))] * 10, jnp.ones((10_000, 4)))
        return peak_bytes(jax.make_jaxpr(jax.grad(loss))(*arguments)) / arguments[1].nbytes

    def layer(x, weights):  # Its gradient needs three arrays as large as x.
        return jnp.sin(x @ weights) @ weights

    assert 30 <= peak(layer) <= 33 and 10 <= peak(jax.checkpoint(layer)) <= 16


def test_the_guess_at_memory_counts_a_table_that_is_changed_in_place_once():
    def program(table):
        return jax.lax.while_loop(
            lambda t: t[0, 0] < 9, lambda t: t.at[jnp.arange(3)].add(1), table
        )

    table = jnp.zeros((10_000, 4))
    assert peak_bytes(jax.make_jaxpr(program)(table)) == pytest.approx(table.nbytes, rel=0.01)


def test_an_estimate_has_the_flops_and_traffic_that_the_nnlm_has_by_hand(config, ask):
    shape = {"dim": 8, "window": 3, "hidden": 16, "tie": False, "negative": 0, "min_count": 1}
    found = ask("plan", config("nnlm", batch_size=64, accumulate=2, **shape), "--estimate")
    words = 42
    weights = words * 8 + 24 * 16 + 16 + 16 * words + words
    assert (found["fits"], found["estimated"], found["parameters"]) == (True, True, weights)
    assert found["compiler"] == "estimate"
    assert found["flops_per_step"] == 6 * 64 * (24 * 16 + 16 * words)
    assert found["bytes_sent_per_device"] == pytest.approx(2 * 3 / 4 * 4 * weights, rel=0.01)
    assert 12 * weights <= found["state_bytes_per_device"] < found["bytes_per_device"]
    assert found["settings"]["dtype"] == "bfloat16" and not found["advice"]


@pytest.mark.parametrize(
    ("model", "each", "width"), [("word2vec", 64, 2 * (8 + 1)), ("glove", 64, 2 * 18 + 1)]
)
def test_tables_are_exchanged_once_a_round_and_no_device_repeats_anothers_scatter(
    config, model, each, width, monkeypatch, emulating
):
    def cost(devices, local_steps):
        settings = {"dim": 8, "min_count": 1, "steps": 5000, "local_steps": local_steps}
        with job_of(config(model, batch_size=each * devices, **settings), devices) as (_, job):
            return compiled_cost(job, jax.devices()[:devices])

    if jax.__version_info__ < (0, 11):  # The tests' quick settings would turn scatters into loops.
        usual = {"xla_cpu_use_fusion_emitters": True}
        compile = functools.partialmethod(jax.stages.Lowered.compile, compiler_options=usual)
        monkeypatch.setattr(jax.stages.Lowered, "compile", compile)

    alone, shared, rounds = cost(1, 1), cost(4, 1), cost(4, 5)
    assert alone.values_scattered == rounds.values_scattered == shared.values_scattered / 4 > 0
    assert alone.flops == rounds.flops and alone.bytes_sent == 0
    assert rounds.bytes_sent == pytest.approx(2 * 3 / 4 * 4 * 40 * width / 5, rel=0.05)


def test_loops_and_exchanges_are_read_in_the_forms_that_other_compilers_print():
    text = """
%test (p: (s32[])) -> pred[] {
  %limit = s32[]{:T(128)} constant(6)
  ROOT %below = pred[] compare(%i, %limit), direction=LT
}
%turn (p: (s32[])) -> (s32[]) {
  %begin = (bf16[5,8], bf16[10,8]) all-gather-start(%x), replica_groups=[4,2]<=[8]
  %end = bf16[10,8]{1,0:T(8,128)(2,1)} all-gather-done(%begin)
  ROOT %sum = f32[3]{0} reduce-scatter(%y), replica_groups={{0,1,2,3},{4,5,6,7}}
}
ENTRY %main (p: s32[]) -> s32[] {
  ROOT %loop = (s32[]) while(%t), condition=%test, body=%turn
}
"""
    assert work_per_step(text, devices=8, steps=1).bytes_sent == 6 * (160 / 2 + 12 * 3)


def test_a_refusal_by_the_compiler_gives_the_memory_and_what_to_change(config, cli, monkeypatch):
    def refuse(self):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory "
            "space hbm. Used 23.84G of 15.75G hbm. Exceeded hbm capacity by 8.09G."
        )

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    monkeypatch.setattr(targets, "absent_devices", lambda _: contextlib.nullcontext(jax.devices()))
    sizes = {"layers": 1, "dim": 4096, "max_vocab": 100_000, "batch_size": 32, "context": 64}
    path = config("gpt", tokenizer="chars", split_state=False, **sizes)
    status, out, _ = cli("plan", path, "--stand-in")
    assert status == 0 and "does not fit v5e-4" in out and "23.84 GiB of 16.00 GiB" in out
    assert all(f"- {key} = " in out for key in ("split_state", "accumulate", "remat"))


@pytest.mark.parametrize("subwords", [False, True])
def test_sharding_is_advised_only_where_the_config_takes_it(config, monkeypatch, subwords):
    cost = Cost(20 * 2**30, 10 * 2**30, 0, 0)
    monkeypatch.setattr("jaxemb.cluster.planning.cost.estimated_cost", lambda *_: cost)
    path = config("word2vec", preset="tiny", subwords=subwords, local_steps=4, batch_size=64)
    advice = " ".join(jaxemb.plan(path, estimate=True)["advice"])
    assert ("split_state = true" in advice) == ("more chips" in advice) != subwords
    assert "batch_size = 32" in advice and "accumulate" not in advice


def test_a_stand_in_has_the_vocabulary_that_was_asked_for(config):
    path = config("word2vec", corpus="tfds:wikipedia", max_vocab=5000, dim=4)
    found = jaxemb.plan(path, estimate=True)
    assert (found["corpus"], found["parameters"]) == ("stand-in", 2 * 5000 * 4)
    assert found["settings"]["batch_size"] == 4 * 32_768


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topology": "v5e-9"}, "Unknown --topology 'v5e-9'. Did you mean"),
        ({"topology": "h100"}, "Did you mean h100-8"),
        ({"topology": "H100-12"}, "1 to 8 cards, or whole hosts of 8"),
        ({"topology": "a100-0"}, "1 to 8 cards"),
        ({"devices": 8}, "asks for 8 devices, and v5e-4 has 4"),
        ({"corpus": "gs://bucket/text"}, "Set max_vocab"),
        ({"corpus": []}, "`corpus` must be text, or a list of texts"),
        ({"dimm": 3}, "Unknown setting 'dimm' in .*Did you mean dim?"),
    ],
)
def test_a_mistake_is_named(config, settings, message):
    with pytest.raises(JaxembError, match=message):
        jaxemb.plan(config("word2vec", **settings), estimate=True)


def test_without_libtpu_the_remedy_is_named(config, monkeypatch):
    monkeypatch.setattr(targets, "has_compiler", lambda _: False)
    with pytest.raises(JaxembError, match=r"`tpu` extra.*--estimate"):
        jaxemb.plan(config("word2vec"))


def test_without_the_gpu_compiler_the_remedy_is_named(config, monkeypatch):
    monkeypatch.setattr(targets, "has_compiler", lambda _: False)
    with pytest.raises(JaxembError, match=r"`cuda` extra.*--estimate"):
        jaxemb.plan(config("word2vec"), topology="h100-8")


def test_a_run_does_not_fit_the_part_of_a_card_that_jax_leaves_alone(config, monkeypatch):
    cost = Cost(70 * 2**30, 0, 0, 0)
    monkeypatch.setattr("jaxemb.cluster.planning.cost.estimated_cost", lambda *_: cost)
    plan = functools.partial(jaxemb.plan, config("nnlm"), topology="h100-1", estimate=True)
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95" in plan()["advice"][0]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    assert plan()["fits"]


@pytest.mark.parametrize("freeze", [False, True])
def test_fine_tuning_is_planned_as_it_would_run(tmp_path, freeze):
    rows = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *LABELLED])
    (file := tmp_path / "task.tsv").write_text(rows, "utf-8")
    table = {"model": HERE / "format-1/bert", "task": "classify", "train": file, "dev": file}
    lines = [f"{key} = {json.dumps(str(value))}" for key, value in table.items()]
    lines += ['out = "run"', "epochs = 3", "batch_size = 4", f"freeze = {json.dumps(freeze)}"]
    (path := tmp_path / "tune.toml").write_text("\n".join(lines))
    found = jaxemb.plan(path, topology="h100-2", estimate=True)
    assert found["fits"] and found["steps"] == 3 * -(-len(LABELLED) // 4)
    assert found["bytes_sent_per_device"] == pytest.approx(4 * found["parameters"], abs=64)
    assert (found["parameters"] < 200) == freeze


def test_the_process_is_left_free_to_train_on_a_gpu(config, monkeypatch):
    def describe(*_, **__):
        assert os.environ["TPU_LOG_DIR"] == "disabled"
        assert jax.config.values["jax_platforms"] is None  # Restoring it later would be too late.
        return types.SimpleNamespace(devices=devices)

    devices = jax.devices()
    monkeypatch.setattr(targets, "has_compiler", lambda _: True)
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", describe)
    monkeypatch.delenv("TPU_LOG_DIR", raising=False)
    before, platforms = dict(os.environ), jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    try:
        assert jaxemb.plan(config("word2vec", preset="tiny"))["fits"]
        assert jax.config.values["jax_platforms"] is None and dict(os.environ) == before
    finally:
        jax.config.update("jax_platforms", platforms)


def test_a_corpus_may_be_a_path_or_a_tuple(config, corpus_file):
    path = config("word2vec", corpus="missing.txt", preset="tiny")
    assert jaxemb.plan(path, corpus=corpus_file, estimate=True)["corpus"] == "read"
    assert read_experiment(path, {"corpus": (corpus_file,)}).inputs["corpus"] == [str(corpus_file)]


def small(config, model):
    """With attention of a shape that the TPU's kernel takes."""
    shape = {"layers": 1, "heads": 1, "context": 512, "split_state": True, "batch_size": 4}
    return config(model, preset="tiny", **shape if model in ("gpt", "bert") else {})


@pytest.mark.parametrize("model", models.names())
@pytest.mark.slow
def test_the_step_lowers_for_a_tpu_and_for_cuda(config, model):
    with job_of(small(config, model)) as (_, job):
        # Without cuDNN at hand, the card is one that has no bfloat16.
        for platform, target in {"tpu": ("tpu", True), "cuda": ("gpu", False)}.items():
            with parallel.compiling_for(parallel.Target(*target)):
                traced = trace_step(job, jax.devices())
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert "stablehlo.all_reduce" in text and product_flops(traced.jaxpr) > 0
            assert ("tpu_custom_call" in text) == (platform == "tpu" and model in ("gpt", "bert"))


@pytest.mark.skipif(not topologies.has_compiler("tpu"), reason="the tpu extra is not installed")
def test_the_tpus_compiler_takes_every_step_with_no_network(config):
    script = "import jaxemb, json, sys; print(json.dumps([*map(jaxemb.plan, sys.argv[1:])]))"
    paths = [small(config, model) for model in models.names()]
    alone = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*alone, "true"]).returncode:
        pytest.skip("this system does not let a process leave the network")
    done = subprocess.run(
        [*alone, sys.executable, "-c", script, *paths], env=environment(), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    for found in json.loads(done.stdout):
        assert found["fits"] and not found["estimated"] and found["bytes_sent_per_device"] > 0


@pytest.mark.parametrize("model", models.names())
def test_each_model_has_a_config_at_its_papers_scale(model):
    experiment = read_experiment(ROOT / f"experiments/{model}-paper.toml", {})
    assert experiment.model == model and topologies.topology_named(experiment.options.topology)


def test_a_shape_that_the_parent_contradicts_is_refused_even_as_the_default(config, finished_run):
    path = config("word2vec", init=str(finished_run), dim=models.config_type("word2vec")().dim)
    with pytest.raises(JaxembError, match="--dim cannot be chosen"):
        jaxemb.plan(path, estimate=True)


def test_a_presets_shape_gives_way_to_the_parents(config, tmp_path):
    (parent := tmp_path / "vectors.txt").write_text("cat0 1 2 3\n")
    with job_of(config("word2vec", init=str(parent), preset="tiny")) as (settings, _):
        assert settings.dim == 3


def test_the_nnlms_full_softmax_holds_no_weights_for_each_example():
    found = jaxemb.plan(ROOT / "experiments/nnlm-paper.toml", estimate=True)
    assert found["bytes_per_device"] < 2**30


@pytest.mark.slow
def test_sharding_the_weights_adds_no_flops(config):
    settings = {"model": "bert", "preset": "tiny", "layers": 1, "batch_size": 8}
    whole, sharded = (
        jaxemb.plan(config(split_state=split, **settings), topology="v5e-4", estimate=True)
        for split in (False, True)
    )
    assert sharded["flops_per_step"] == whole["flops_per_step"]
