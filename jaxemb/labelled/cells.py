"""A list or a record that was printed into one cell, as pandas and Hugging Face save them."""

import ast
import json
import re
from typing import Any

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++""")
_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern})\s*+,?+)*+\s*+\]")
_ARRAY = re.compile(rf"array\(({_LIST.pattern})(?:,\s*dtype=[^()]+)?\)")


def unprinted(cell: Any) -> Any:
    """Any other cell is left as it is."""
    if not isinstance(cell, str) or (text := cell.strip())[:1] not in ("[", "{"):
        return cell
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        if _LIST.fullmatch(text):  # NumPy prints no commas, and Python would join its strings.
            return list(map(ast.literal_eval, _ITEM.findall(text)))
        found = ast.literal_eval(_ARRAY.sub(r"\1", text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
    return found if isinstance(found, list | dict) else cell
