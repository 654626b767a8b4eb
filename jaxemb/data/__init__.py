"""From a corpus to batches. With `jaxemb.training`, this is the training kit."""

from typing import TYPE_CHECKING

from jaxemb.lazy import exports

if TYPE_CHECKING:
    from jaxemb.data.batches import Batches, padded_windows, windows
    from jaxemb.data.corpus import Corpus
    from jaxemb.data.reading import prepare

__getattr__, __dir__, __all__ = exports(__name__)
