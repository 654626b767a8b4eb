"""From a corpus to batches. With `jaxemb.training`, this is the kit for models of your own.

Example:
    >>> corpus = jaxemb.data.prepare("corpus.txt")
    >>> jaxemb.data.windows(corpus, length=5, batch_size=32)(0).shape
    (32, 5)
"""

from typing import TYPE_CHECKING

from jaxemb.lazy import exports

if TYPE_CHECKING:
    from jaxemb.data.batches import Batches, padded_windows, windows
    from jaxemb.data.corpus import Corpus
    from jaxemb.data.reading import prepare

__getattr__, __dir__, __all__ = exports(__name__)
