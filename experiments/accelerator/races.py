"""GPT and BERT against PyTorch, on made-up text and with random weights, so with no download."""

import os
from collections.abc import Iterator

import numpy as np

from experiments.accelerator.findings import Finding, Setting
from experiments.benchmarks import duel, gpt_bert
from experiments.benchmarks.duel import Task
from experiments.benchmarks.gpt_bert.tasks import STEPS, WARM_UP, Shape
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.racing import OURS, Lap
from jaxemb.cluster.planning.stand_in import made_up_lines

GPT2 = Shape(context=1024, vocabulary=50_257, layers=12, dim=768, heads=12, batch=32)
BERT_BASE = Shape(context=512, vocabulary=30_522, layers=12, dim=768, heads=12, batch=64)
SMALL = Shape(context=32, vocabulary=512, layers=1, dim=64, heads=1, batch=4)
TEXTS, FEW_TEXTS = 16_384, 64


def gpt(setting: Setting) -> Iterator[Finding]:
    return _training("gpt", GPT2, setting, "400,000 tokens/s, and ahead of torch.compile")


def bert(setting: Setting) -> Iterator[Finding]:
    return _training("bert", BERT_BASE, setting, "1.2 times transformers")


def _training(model: str, shape: Shape, setting: Setting, target: str) -> Iterator[Finding]:
    shape = SMALL if setting.is_rehearsal else shape
    inputs = _inputs(setting, made_up_lines(50_000, 100_000 if setting.is_rehearsal else 4_000_000))
    tokens, laps = (STEPS - WARM_UP) * shape.batch * shape.context, {}
    for side, lap in _laps(Task("train", model, shape._asdict()), "transformers", inputs):
        laps[side] = lap
        yield Finding(side, f"{tokens / lap.seconds:,.0f} tokens/s")
    yield _speed_up(laps, target)


def embed(setting: Setting) -> Iterator[Finding]:
    """Both sides read one folder, and multiply in float32."""
    import transformers

    shape, texts = (SMALL, FEW_TEXTS) if setting.is_rehearsal else (BERT_BASE, TEXTS)
    words = [f"w{number}" for number in range(shape.vocabulary - 5)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    folder, rng = setting.scratch / "bert", np.random.default_rng(0)
    transformers.BertTokenizer({t: n for n, t in enumerate(tokens)}).save_pretrained(folder)
    transformers.BertModel(transformers.BertConfig(**shape.for_transformers)).save_pretrained(
        folder
    )
    # Sentences and paragraphs, as the benchmarks' real texts have them.
    lengths = rng.lognormal(3.3, 0.7, texts).clip(3, min(140, shape.context - 2)).astype(int)
    inputs = _inputs(
        setting,
        (
            " ".join(words[n] for n in rng.integers(len(words), size=(length,)))
            for length in lengths
        ),
    )
    laps = dict(
        _laps(Task("embed", str(folder), {"texts": texts}), "sentence-transformers", inputs)
    )
    for side, lap in laps.items():
        yield Finding(side, f"{texts / lap.seconds:,.0f} texts/s")
    gap = float(np.abs(np.subtract(*(lap.answer for lap in laps.values()))).max())
    yield Finding("vectors", f"differ by at most {gap:.1e}", gap < 1e-3)
    yield _speed_up(laps, "1.2 times")


def _inputs(setting: Setting, lines: Iterator[str]) -> Inputs:
    inputs = Inputs(setting.scratch, setting.scratch)
    inputs.wikipedia.parent.mkdir()
    inputs.wikipedia.write_text("".join(f"{line}\n" for line in lines))
    return inputs


def _laps(task: Task, peer: str, inputs: Inputs) -> Iterator[tuple[str, Lap]]:
    # The peer uses one card, and so must we.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    [race] = duel.races(gpt_bert.__name__, {task.kind: task}, peer, inputs, None)
    return ((name, side(inputs.scratch, 0)) for name, side in race.sides.items())


def _speed_up(laps: dict[str, Lap], target: str) -> Finding:
    ratio = min(lap.seconds for side, lap in laps.items() if side != OURS) / laps[OURS].seconds
    return Finding("speed-up", f"{ratio:.2f} times (target: {target})")
