"""COPA's XML as a table: an item's attributes and children are its cells."""

from xml.parsers import expat

from jaxemb.errors import JaxembError
from jaxemb.labelled.tables import Table, table_of_placed


def copa_table(name: str, text: str) -> Table:
    """expat tells each item's line, and opens no file that the document names."""
    parser = expat.ParserCreate()
    items: list[tuple[str, dict[str, str]]] = []
    inside: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag == "item":
            items.append((f"line {parser.CurrentLineNumber}", dict(attributes)))
        inside.append("premise" if tag == "p" else tag)

    def add(characters: str) -> None:
        if inside[-2:-1] == ["item"]:
            cells = items[-1][1]
            cells[inside[-1]] = cells.get(inside[-1], "") + characters

    parser.StartElementHandler, parser.CharacterDataHandler = start, add
    parser.EndElementHandler = lambda tag: inside.pop()
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise JaxembError(f"{name} is not valid XML ({error}).") from None
    return table_of_placed(name, items)
