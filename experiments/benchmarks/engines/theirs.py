"""The peers' side. Each tries several settings, and its fastest counts."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.engines import tasks
from experiments.benchmarks.gpt_bert import tasks as gpt_bert
from experiments.benchmarks.processes import cores

_GRAPHS = {tasks.MINILM: "Xenova/all-MiniLM-L6-v2"}
_MOST_TOKENS = 256  # The model's own limit, which jaxemb follows too.
_BATCH_SIZES = (1, 4, 16)

Encode = Callable[[list[str], int], np.ndarray]


def _onnx_encoders(name: str, int8: bool) -> Iterator[Encode]:
    """The published graph and a fused one, each with all cores on a batch or one on each."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_truncation(_MOST_TOKENS)
    tokenizer.no_padding()
    published = hf_hub_download(_GRAPHS[name], "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        optimize_model(published).save_model_to_file(fused := f"{scratch}/fused.onnx")
        for number, graph in enumerate((published, fused)):
            if int8:
                options = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}
                quantize_dynamic(graph, graph := f"{scratch}/{number}.onnx", **options)
            for workers in {1, cores()}:
                settings = onnxruntime.SessionOptions()
                settings.intra_op_num_threads = cores() // workers
                session = onnxruntime.InferenceSession(graph, settings)
                yield functools.partial(_encode, session, tokenizer, workers)


def _encode(session: Any, tokenizer: Any, workers: int, texts: list[str], size: int) -> np.ndarray:
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([-len(own) for own in ids])

    def sums(numbers: np.ndarray) -> np.ndarray:
        tokens = np.zeros((len(numbers), len(ids[numbers[0]])), np.int64)
        for row, number in zip(tokens, numbers, strict=True):
            row[: len(ids[number])] = ids[number]
        mask = np.sign(tokens)
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
        return (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]

    batches = np.split(order, range(size, len(order), size))
    with ThreadPoolExecutor(workers) as pool:
        found = np.concatenate([*(pool.map if batches[1:] and workers > 1 else map)(sums, batches)])
    return (found / np.linalg.norm(found, axis=1, keepdims=True))[order.argsort()]


def embed(name: str, corpus: Path, texts: int, int8: bool) -> Outcome:
    def work(encode: Encode, size: int) -> Any:
        return encode(chosen, size)[:, :8].tolist()

    chosen = duel.mixed_texts(corpus, texts)
    settings = itertools.product(_onnx_encoders(name, int8), _BATCH_SIZES)
    return duel.best_run(*(functools.partial(work, *setting) for setting in settings))


def query(name: str, corpus: Path) -> Outcome:
    def work(encode: Encode) -> Any:
        return [encode([text], 1)[0, :8].tolist() for text in chosen]

    chosen = tasks.queries(corpus)
    return duel.best_run(*(functools.partial(work, one) for one in _onnx_encoders(name, False)))


def generate(name: str, corpus: Path, prompts: int, int8: bool) -> Outcome:
    import ctranslate2

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    chosen = gpt_bert.prompts(corpus, prompts)

    def work(generator: Any, size: int) -> list[str]:
        made = generator.generate_batch(
            [encoding.tokens for encoding in tokenizer.encode_batch(chosen)],
            max_length=gpt_bert.NEW_TOKENS,
            include_prompt_in_result=False,
            max_batch_size=size,
        )
        return tokenizer.decode_batch([one.sequences_ids[0] for one in made])

    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(name)
        converter.convert(folder, quantization="int8" if int8 else "float32", force=True)
        works = [
            functools.partial(
                work,
                ctranslate2.Generator(folder, inter_threads=n, intra_threads=cores() // n),
                -(-prompts // n),
            )
            for n in {1, min(prompts, cores())}
        ]
    return duel.best_run(*works)


def static(name: str, corpus: Path, texts: int) -> Outcome:
    from model2vec import StaticModel

    model = StaticModel.from_pretrained(tasks.static_folder(name, corpus))
    chosen = duel.mixed_texts(corpus, texts)
    return duel.best_run(lambda: model.encode(chosen)[:100, :8].tolist())


if __name__ == "__main__":
    duel.serve({"embed": embed, "query": query, "generate": generate, "static": static})
