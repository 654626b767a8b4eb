"""`--dtype int8`, against float32."""

import jax
import jax.numpy as jnp
import numkong
import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.nn import quantised
from jaxemb.nn.quantised import Quantised, QuantisedOutput
from jaxemb.vectors.table import unit
from tests.helpers import topic_lines
from tests.stored.make import HERE, LINES


@pytest.fixture
def fast(monkeypatch):
    monkeypatch.setattr(quantised, "is_faster", lambda many_rows: True)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("rows", "many_rows"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("width", [64, 15])
def test_each_form_of_the_product_is_near_the_exact_one(rows, many_rows, width):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(rows, width)) * 1e-4, rng.normal(size=(40, width))
    weights[7] = 0
    matrix = Quantised.of(jnp.asarray(weights), many_rows=many_rows)
    assert (
        0
        < relative_error(jax.jit(Quantised.project)(matrix, jnp.asarray(x)), x @ weights.T)
        < 0.015
    )


def test_the_logits_survive_a_column_that_the_last_norm_makes_huge():
    rng, gains = np.random.default_rng(0), np.append(np.ones(63), 300)
    tokens, bias = rng.normal(size=(50, 64)) / gains + 1, rng.normal(size=64) * gains
    states = rng.normal(size=(4, 64)) * gains + bias
    output = QuantisedOutput.of(jnp.asarray(tokens), {"scale": gains, "bias": jnp.asarray(bias)})
    found, exact = map(jax.nn.log_softmax, (output.logits(jnp.asarray(states)), states @ tokens.T))
    assert relative_error(found, exact) < 0.01


@pytest.mark.slow
def test_minilm_keeps_a_cosine_of_99_hundredths(peers, fast):
    exact, small = (
        jaxemb.load(f"hf:{peers.MINILM}", dtype=d).embed(peers.TEXTS) for d in ("float32", "int8")
    )
    assert np.abs(small - exact).max() > 1e-4 and np.vecdot(unit(small), unit(exact)).min() > 0.995


@pytest.mark.slow
def test_gpt_generates_and_scores_nearly_alike(fast):
    exact, small = (jaxemb.load(HERE / "format-1/gpt", dtype=d) for d in ("float32", "int8"))
    scores = [model.evaluate(perplexity=LINES)[0]["score"] for model in (exact, small)]
    assert scores[1] == pytest.approx(scores[0], rel=0.02) and scores[0] != scores[1]
    assert small.generate("the cat", max_tokens=2) == exact.generate("the cat", max_tokens=2)


@pytest.mark.slow
def test_the_commands_take_it_and_an_export_stays_exact(fast, ask, tmp_path):
    run, types = HERE / "format-1/tuned-bert", ("float32", "int8")
    (tmp_path / "t.txt").write_text("\n".join(LINES[:4]))
    found = {}
    for dtype in types:
        ask("embed", run, "t.txt", "--out", f"{dtype}.npz", "--dtype", dtype)
        ask("index", run, "t.txt", "--out", dtype, "--dtype", dtype)
        found[dtype] = [
            np.load(f"{dtype}.npz")["embeddings"],
            np.array([row["score"] for row in ask("predict", run, "t.txt", "--dtype", dtype)]),
            np.array([hit["score"] for hit in ask("search", dtype, "cat", "--mode=dense")]),
        ]
    assert all(0 < relative_error(*pair) < 0.02 for pair in zip(*found.values(), strict=True))
    exports = (jaxemb.load(run, dtype=d).export(tmp_path / f"hf-{d}", "hf") for d in types)
    assert len({(folder / "model.safetensors").read_bytes() for folder in exports}) == 1


def test_where_it_is_no_faster_the_answer_is_exact(monkeypatch, caplog):
    monkeypatch.setattr("numkong.get_capabilities", lambda: {"haswell": True, "icelake": False})
    assert quantised.is_faster(many_rows=False)
    both = (jaxemb.load(HERE / "format-1/bert", dtype=d) for d in ("float32", "int8"))
    np.testing.assert_array_equal(*(model.embed(topic_lines(2)) for model in both))
    assert "int8 is no faster here" in caplog.text


def test_other_models_say_which_can(finished_run):
    with pytest.raises(JaxembError, match=r"--dtype int8 needs .*gpt"):
        jaxemb.load(finished_run, dtype="int8")


def test_numkong_knows_the_processors_by_those_names():
    assert {*quantised._WITH_INT8_PRODUCTS} <= numkong.get_capabilities().keys()


@pytest.mark.parametrize(("rows", "many_rows"), [(1, False), (8, False), (64, True)])
def test_no_matrix_is_widened_in_a_loop_over_tokens(rows, many_rows, optimised):
    """XLA does so, and is slower than in float32, for a product that its int8 kernels refuse."""

    def decode(matrix, x, tokens):
        return jax.lax.fori_loop(0, tokens, lambda _, x: matrix.project(x), x)

    matrix = Quantised.of(jnp.ones((1024, 1024)), many_rows=many_rows)
    program = jax.jit(decode).lower(matrix, jnp.ones((rows, 1024)), 5).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * matrix.codes.size


@pytest.mark.slow
def test_a_distilled_table_stays_exact(fast, tmp_path):
    models = {d: jaxemb.load(HERE / "format-1/bert", dtype=d) for d in ("float32", "int8")}
    tables = (jaxemb.load(model.export(tmp_path / f"{d}.npz")) for d, model in models.items())
    np.testing.assert_array_equal(*(table.vectors for table in tables))


@pytest.mark.parametrize(("dtype", "message"), [("int8", "needs"), ("int4", "int4")])
def test_an_index_checks_the_type_for_an_open_model(finished_run, tmp_path, dtype, message):
    with pytest.raises(JaxembError, match=message):
        jaxemb.index(jaxemb.load(finished_run), ["cat0 cat1"], out=tmp_path / "i", dtype=dtype)
