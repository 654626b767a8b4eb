"""The task embed: one vector for each text, such that texts which belong together are close."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.distributed.parallel import AXIS
from jaxemb.evaluation.retrieval import measures
from jaxemb.evaluation.scores import Score, pearson, spearman
from jaxemb.finetuning.backbone import Backbone
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.files.pairs import kind_of
from jaxemb.finetuning.sequences import InputSequence, Instance
from jaxemb.finetuning.tasks.spec import Record, TaskSpec, score_row
from jaxemb.nn.contrastive import cosent, info_nce, normalize
from jaxemb.nn.losses import summed
from jaxemb.task import Task
from jaxemb.vectors.table import unit

Vectors = Float[Array, "E K D"]

_COSINES_AT_ONCE, _RANKED = 1 << 24, 10


def _encode(
    task: Task, backbone: Backbone, examples: Examples, training: bool
) -> tuple[list[Instance], int]:
    """A query and its documents get their prompts. Texts that are compared alike get the usual."""
    pooling, room = backbone.trained.pooling, backbone.room(task.max_length, 1)
    roles = ("query", "document") if kind_of(examples) == "pairs" else (None, None)
    prompts = [pooling.prompts.text(role) if pooling else "" for role in roles]

    def sequence(text: str, prompt: str) -> InputSequence:
        size = len((whole := tokenized[prompt + text]).ids)
        start = max(0, size - room) if pooling and pooling.truncation_side == "left" else 0
        built = backbone.build_sequence([whole.part(start, start + room)])
        if prompt and pooling and not pooling.pools_prompt:
            skipped = built.last_start + len(tokenized[prompt].ids)
            built.token_types[: min(skipped, len(built.tokens) - 1)] = 1
        return built

    items = [[(text, prompts[n > 0]) for n, text in enumerate(one.texts)] for one in examples.items]
    tokenized = backbone.tokenize_distinct([*prompts, *(p + t for one in items for t, p in one)])
    instances = [
        Instance(n, [sequence(*text) for text in one], _target(task, example) if training else None)
        for n, (one, example) in enumerate(zip(items, examples.items, strict=True))
    ]
    return instances, sum(any(len(tokenized[p + t].ids) > room for t, p in one) for one in items)


def _target(task: Task, example: Example) -> Any:
    """A rating, or else a key for each text, which is the same for texts that mean the same."""
    if task.training_kind == "ratings":
        return np.float32(example.target)
    names = example.texts if example.target is None else [example.target] * 2
    keys = [zlib.crc32(name.encode()) >> 1 for name in names]
    return np.pad(np.array(keys, np.int32), (0, task.texts - len(keys)))


def _loss(task: Task, vectors: Vectors, lengths: Int[Array, "E K"], targets: Array) -> Any:
    """With Matryoshka widths, it is the mean of that of each (Kusupati et al. 2022)."""
    of_width = _rated_loss if task.training_kind == "ratings" else _ranking_loss
    widths = dict.fromkeys([vectors.shape[-1], *task.matryoshka_dims])
    found = [of_width(vectors[..., :width], lengths > 0, targets, task.scale) for width in widths]
    return sum(total for total, _ in found) / len(found), found[0][1]


def _rated_loss(vectors: Vectors, real: Array, ratings: Array, scale: float) -> Any:
    """Every device has the loss of the whole batch, and so counts as one."""
    cosines = normalize(vectors).prod(axis=1).sum(axis=-1)
    return cosent(*_of_all((cosines, ratings, real[:, 0])), scale), 1


def _ranking_loss(vectors: Vectors, real: Array, keys: Int[Array, "E K"], scale: float) -> Any:
    """A query's negatives are the documents of all devices, but for itself and its positives."""
    documents, are_real, all_keys = _of_all((vectors[:, 1:], real[:, 1:], keys))
    candidates, each = all_keys[:, 1:].ravel(), documents.shape[1]
    has_query = (keys[:, :1] == all_keys[None, :, 0]) & are_real[None, :, 0]
    is_positive = all_keys[:, 1:2] == candidates[None]
    are_right = has_query.astype(jnp.float32) @ is_positive.astype(jnp.float32) > 0
    are_negatives = are_real.reshape(1, -1) & ~are_right & (keys[:, :1] != candidates[None])
    own = each * (jax.lax.axis_index(AXIS) * len(keys) + jnp.arange(len(keys)))
    documents = documents.reshape(len(candidates), -1)
    return summed(info_nce(vectors[:, 0], documents, own, are_negatives, scale), real[:, 0])


def _of_all(arrays: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    return jax.lax.all_gather(arrays, AXIS, tiled=True)


def _scores(task: Task, examples: Examples, records: list[Record]) -> list[Score]:
    """The goal at each Matryoshka width follows, as in `spearman_64`."""
    of_width = _correlations if kind_of(examples) == "ratings" else _rankings
    vectors = [record["vectors"] for record in records]
    found = of_width(examples.items, list(map(unit, vectors)))
    for width in task.matryoshka_dims:
        narrow = of_width(examples.items, [unit(own[:, :width]) for own in vectors])
        found[f"{_goal(task)}_{width}"] = narrow[_goal(task)]
    return [score_row(examples, metric, score) for metric, score in found.items()]


def _correlations(items: list[Example], vectors: list[np.ndarray]) -> dict[str, float | None]:
    sides = [one.target for one in items], [float(own[0] @ own[1]) for own in vectors]
    return {"spearman": spearman(*sides), "pearson": pearson(*sides)}


def _rankings(items: list[Example], vectors: list[np.ndarray]) -> dict[str, float | None]:
    """Each query ranks the file's documents. A text of a class ranks all the other texts."""
    first = int(items[0].target is None)  # The first of an example's texts that is a document.
    queries, documents, groups = dict[str, Any](), dict[str, Any](), dict[str, dict[str, int]]()
    for one, own in zip(items, vectors, strict=True):
        queries[one.texts[0]] = own[0], one.target or one.texts[0]
        documents |= zip(one.texts[first:], own[first:], strict=False)
        groups.setdefault(one.target or one.texts[0], {})[one.texts[first]] = 1
    names, table, found = list(documents), np.stack(list(documents.values())), []
    asked = list(queries.items())
    for start in range(0, len(asked), step := max(1, _COSINES_AT_ONCE // len(names))):
        cosines = np.stack([vector for _, (vector, _) in asked[start : start + step]]) @ table.T
        for (query, (_, group)), row in zip(asked[start : start + step], cosines, strict=True):
            relevant = groups[group] if first else {t: 1 for t in groups[group] if t != query}
            best = np.argpartition(-row, min(_RANKED, len(row) - 1))[: _RANKED + 1]
            ranked = (names[n] for n in best[np.argsort(-row[best], kind="stable")])
            ranking = [text for text in ranked if text != query or text in relevant]
            found += [measures(ranking, relevant)] if relevant else []
    ndcg, _, mrr = np.mean(found, axis=0).tolist() if found else (None,) * 3
    return {"ndcg@10": ndcg, "mrr@10": mrr}


def _goal(task: Task) -> str:
    return "spearman" if task.dev_kind == "ratings" else "ndcg@10"


EMBED = TaskSpec(
    outputs=lambda task: 0,
    encode=_encode,
    loss=_loss,
    decode=lambda task, example, outputs: {"vectors": outputs[0][1][: len(example.texts)]},
    score=_scores,
    goal=_goal,
    compares_examples=True,
)
