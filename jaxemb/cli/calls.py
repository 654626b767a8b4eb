"""What several commands do alike around their call."""

from typing import Any

import jaxemb
from jaxemb.cli import display
from jaxemb.cli.arguments import Result


def load_source(
    source: str, source_encoding: str, options: dict[str, Any], dtype: str = "float32"
) -> "jaxemb.Model":
    """For a command whose --lenient also concerns its other files, and so stays in `options`."""
    return jaxemb.load(
        source, source_encoding=source_encoding, lenient=options["lenient"], dtype=dtype
    )


def records(found: list[Any]) -> list[dict[str, Any]]:
    return [one._asdict() for one in found]


def ranked(found: list[Any]) -> Result:
    return records(found), display.ranking(found)
