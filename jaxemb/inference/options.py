"""The options of `generate`. Importing them needs no NumPy."""

from dataclasses import dataclass

from jaxemb.config import Settings, setting
from jaxemb.errors import JaxembError

_MOST_TOKENS = 2**20
ANSWER_DTYPES = ("float32", "int8")


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Settings):
    max_tokens: int = setting(50, "maximum number of new tokens", minimum=1, maximum=_MOST_TOKENS)
    temperature: float | None = setting(
        None,
        "sampling temperature; 0 is greedy decoding (default: 0, or 1 with --top-k, --top-p or "
        "--seed)",
        minimum=0,
    )
    top_k: int | None = setting(
        None, "top-k sampling: sample from the N most likely tokens", minimum=1
    )
    top_p: float | None = setting(
        None,
        "nucleus sampling: sample from the most likely tokens whose probabilities add up to X",
        above=0,
        maximum=1,
    )
    beams: int = setting(
        1, "number of beams for beam search, which excludes sampling", minimum=1, maximum=1024
    )
    seed: int | None = setting(
        None, "random seed for sampling (default: 0)", minimum=0, maximum=2**32 - 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beams * self.max_tokens > _MOST_TOKENS:
            raise JaxembError(f"--beams times --max-tokens must be at most {_MOST_TOKENS:,}.")
        if self.beams > 1 and (self.temperature or self.top_k or self.top_p):
            raise JaxembError(
                "--beams searches and does not sample. Leave out either it, or --temperature, "
                "--top-k and --top-p."
            )

    @property
    def samples(self) -> bool:
        options = (self.temperature, self.top_k, self.top_p, self.seed)
        return self.beams == 1 and self.temperature != 0 and options != (None,) * len(options)
