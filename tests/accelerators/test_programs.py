"""What XLA's GPU compiler makes of each step. It needs no card, and nothing is run."""

import contextlib
import json
import math
import os
import re
import sys

import pytest

import jaxemb
from jaxemb.api.plan import planned_job, planned_tuning
from jaxemb.cluster.config import read_experiment
from jaxemb.cluster.planning import targets
from jaxemb.cluster.planning.cost import trace_step
from jaxemb.cluster.planning.programs import computations
from jaxemb.cluster.planning.targets import hardware_of
from jaxemb.distributed import parallel, topologies
from jaxemb.training.dispatch import dispatch_length
from jaxemb.training.sharding import state_bytes
from tests.helpers import run_process, topic_lines

GIB = 2**30
# Tables that dwarf a step's rows, so that a copy of one shows.
TABLES = {"max_vocab": 50_000, "dim": 2048, "window": 2}
TRANSFORMER = {"layers": 1, "dim": 256, "context": 256, "max_vocab": 512, "dropout": 0.1}
CASES = {
    "word2vec": ("word2vec", TABLES),
    "cbow": ("word2vec", TABLES | {"mode": "cbow"}),
    "glove": ("glove", TABLES),
    "nnlm": ("nnlm", {"max_vocab": 20_000}),
    "elmo": ("elmo", {"max_vocab": 20_000}),
    "gpt": ("gpt", TRANSFORMER | {"rows": 50_257}),
    "bert": ("bert", TRANSFORMER | {"whole_words": True}),
    "retriever": ("retriever", {"max_vocab": 50_000, "batch_size": 256}),
}
QUICK = {("word2vec", 8), ("gpt", 1)}


def on_cards(*names):
    pairs = [(name, cards) for name in names for cards in (1, 8)]
    return [pytest.param(*pair, marks=[pytest.mark.quick] * (pair in QUICK)) for pair in pairs]


def write_config(folder, **table):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in ({"out": "run"} | table).items())
    (path := folder / "run.toml").write_text("".join(lines))
    return path


class Program:
    def __init__(self, path, cards, target=None):
        chips = topologies.accelerators_named(f"h100-{cards}")
        experiment = read_experiment(path, {})
        with contextlib.ExitStack() as held:
            devices = held.enter_context(targets.absent_devices(chips))
            held.enter_context(parallel.compiling_for(target or parallel.Target("gpu", True)))
            hardware = hardware_of(chips, cards)
            if experiment.is_finetuning:
                _, self.job = planned_tuning(experiment, hardware)
            else:
                planned = planned_job(experiment.model, experiment.config, None, hardware)
                _, self.job = held.enter_context(planned)
            compiled = trace_step(self.job, devices).lower().compile()
            self.steps = dispatch_length(self.job)
        self.memory, self.state = compiled.memory_analysis(), state_bytes(self.job.learner)
        self.bodies = computations(compiled.as_text())[1].values()

    def all(self, *operations):
        return [one for body in self.bodies for one in body if one.operation in operations]

    def waits_for_the_host(self):
        loops = [one for one in self.all("while") if "known_trip_count" not in one.rest]
        return loops + self.all("conditional")

    def share_of_factors_in_bfloat16(self):
        """By their elements, whether Triton or cuBLAS multiplies them."""
        sizes = []
        for body in self.bodies:
            results = {one.name: one.result for one in body}
            for one in body:
                if one.operation in ("dot", "convolution") or '"__cublas$' in one.rest:
                    factors = re.findall(r"%([\w.-]+)", one.rest)[:2]
                    sizes += [array for name in factors for array in arrays(results[name])]
        return sum(size for kind, size in sizes if kind == "bf16") / sum(s for _, s in sizes)

    def attention_kernels(self):
        calls = " ".join(one.rest for one in self.all("custom-call"))
        return set(re.findall(r'target="__cudnn\$fmha(\w+)"', calls))

    def largest_exchange(self):
        """In elements, of a result or of a reduce-scatter's operand."""
        found = self.all("all-reduce", "all-reduce-done", "all-gather", "all-gather-done")
        sizes = [size for one in found for _, size in arrays(one.result)]
        sizes += [8 * size for one in self.all("reduce-scatter") for _, size in arrays(one.result)]
        return max(sizes, default=0)

    def check_what_all_have(self):
        assert not self.waits_for_the_host()
        assert self.memory.alias_size_in_bytes >= self.state


def arrays(result):
    found = re.findall(r"(\w+)\[([\d,]*)\]", result)
    return [(kind, math.prod(map(int, filter(None, shape.split(","))))) for kind, shape in found]


def training(folder, name, cards, target=None, **changes):
    model, settings = CASES[name]
    if model in ("word2vec", "glove"):
        settings = settings | {"batch_size": 2048 * cards, "steps": 100_000}
    path = write_config(folder, model=model, corpus="unread.txt", **settings | changes)
    return Program(path, cards, target)


@pytest.mark.parametrize(("name", "cards"), on_cards("word2vec", "cbow", "glove"))
def test_a_sparse_step(tmp_path, name, cards):
    program = training(tmp_path, name, cards)
    program.check_what_all_have()
    assert program.steps > 1
    assert program.job.batches.read(range(1)).shape == (1, cards)  # Only numbers.
    # Several cards each keep the tables that a round began with, and merge them in slices.
    assert program.memory.temp_size_in_bytes < (0.4 + (cards > 1)) * program.state
    assert program.largest_exchange() < 0.05 * TABLES["max_vocab"] * TABLES["dim"]
    if name != "glove":  # It has no matrix product.
        assert program.share_of_factors_in_bfloat16() == 1


@pytest.mark.parametrize("name", ["word2vec", "glove"])
def test_no_card_holds_or_sends_a_sharded_table(tmp_path, name):
    program = training(tmp_path, name, 8, split_state=True, batch_size=512, max_vocab=50_001)
    program.check_what_all_have()
    table = TABLES["max_vocab"] * TABLES["dim"]
    assert program.state < 4 * table * (1.01 / 4 if name == "word2vec" else 1.01 / 2)
    assert program.memory.temp_size_in_bytes < 0.4 * program.state
    assert 0 < program.largest_exchange() < 0.05 * table


@pytest.mark.parametrize("variant", ["hierarchical_softmax", "subwords"])
def test_word2vecs_variants_never_wait_for_the_host(tmp_path, variant):
    training(tmp_path, "word2vec", 8, dim=100, **{variant: True}).check_what_all_have()


@pytest.mark.parametrize(("name", "cards"), on_cards("retriever"))
def test_the_retrievers_step(tmp_path, name, cards):
    training(tmp_path, name, cards).check_what_all_have()


@pytest.mark.parametrize(("name", "cards"), on_cards("nnlm", "elmo", "gpt", "bert"))
def test_a_dense_step(tmp_path, name, cards):
    program = training(tmp_path, name, cards)
    program.check_what_all_have()
    assert program.share_of_factors_in_bfloat16() > 0.98  # BERT's pooler is in float32.
    fused = {"Softmax", "SoftmaxBackward"} if name in ("gpt", "bert") else set()
    assert program.attention_kernels() == fused  # A bias would be in their names.


@pytest.mark.parametrize(("name", "cards"), on_cards("fine-tuning"))
def test_a_step_of_fine_tuning(tmp_path, name, cards):
    import transformers

    lines = topic_lines(400)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(lines).split()})]
    transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained(tmp_path)
    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=1024, **shape)
    transformers.BertModel(config).save_pretrained(tmp_path)
    texts = (" ".join((line.split() * 4)[: 8 + n % 40]) for n, line in enumerate(lines))
    rows = "".join(f"{text}\t{text[:3]}\n" for text in texts)
    (file := tmp_path / "task.tsv").write_text(f"text\tlabel\n{rows}")
    files = {"model": str(tmp_path), "train": str(file), "dev": str(file)}

    program = Program(write_config(tmp_path, task="classify", batch_size=128, **files), cards)
    program.check_what_all_have()
    assert program.share_of_factors_in_bfloat16() > 0.97  # The pooler and the head are float32.
    assert program.attention_kernels() == {"Softmax", "SoftmaxBackward"}


def test_the_cpus_form_of_a_step_fails_these_checks(tmp_path):
    program = training(tmp_path, "gpt", 1, parallel.Target("cpu", False), dtype="float32", rows=512)
    assert program.waits_for_the_host() and not program.attention_kernels()
    assert program.share_of_factors_in_bfloat16() == 0


def test_the_smallest_gpt2_takes_32_sequences_at_once_in_40_gib(tmp_path):
    settings = {"preset": "small", "batch_size": 32, "accumulate": 1}
    path = write_config(tmp_path, model="gpt", corpus="unread.txt", **settings)
    found = jaxemb.plan(path, topology="h100-1", stand_in=True)
    assert found["parameters"] == 124_439_808 and found["bytes_per_device"] < 40 * GIB
    products = 6 * (12 * 12 * 768**2 + 50_304 * 768) + 12 * 14 * 1024 * 768  # For a token.
    assert found["flops_per_step"] == pytest.approx(32 * 1024 * products, rel=1e-3)


def test_no_card_holds_all_of_a_sharded_transformers_weights(tmp_path):
    shape = {"layers": 8, "dim": 4096, "context": 128, "rows": 512, "batch_size": 8}
    program = training(tmp_path, "gpt", 8, split_state=True, **shape)
    program.check_what_all_have()
    weights = 8 * 12 * 4096**2
    gradient = 4 * weights / 8
    assert program.memory.temp_size_in_bytes - gradient < 2 * weights / 2  # Half, in bfloat16.


@pytest.mark.parametrize("topology", ["a100-1", "a100-40gb-2", "h200-8", "h100-16"])
def test_the_command_plans_for_any_cards_with_no_platform_chosen(tmp_path, corpus_file, topology):
    path = write_config(tmp_path, model="nnlm", corpus=str(corpus_file), preset="tiny")
    plain = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    plain["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = run_process("plan", path, "--topology", topology, "--json", env=plain)
    assert done.returncode == 0, done.stderr
    found, cards = json.loads(done.stdout), int(topology.rpartition("-")[2])
    assert (found["fits"], found["compiler"], found["devices"]) == (True, "gpu", cards)
    ring = 2 * (cards - 1) / cards * 4 * found["parameters"]
    assert found["bytes_sent_per_device"] == pytest.approx(ring, rel=0.05)
