"""A language model's continuation of prompts."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxemb.errors import JaxembError, check_not_table
from jaxemb.generation.options import GenerationOptions
from jaxemb.verbs.weights import Weights, ability


def generate(
    weights: Weights | None,
    prompt: str | Iterable[str],
    stream: Callable[[str], object] | None,
    options: Mapping[str, Any],
) -> str | list[str]:
    GenerationOptions.check_names(options)
    checked = GenerationOptions(**{k: v for k, v in options.items() if v is not None})
    check_not_table(prompt, "The prompts")
    several = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes)
    if several and stream:
        raise JaxembError("Only one prompt can be streamed.")
    decoder, able = ability(weights, "decoder", "generate")
    from jaxemb.generation.text import continue_texts, lines_of_words, running_text

    trained = able.on_device
    prompts: list[Any] = list(prompt) if several else [prompt]
    rows = getattr(trained.config, "rows", len(trained.vocabulary))
    script = (running_text if able.are_transformer else lines_of_words)(trained.vocabulary, rows)
    texts = continue_texts(
        decoder(trained.config, rows), trained.params, script, prompts, checked, stream
    )
    return texts if several else texts[0]
