"""Settings for the whole process, which the command may choose and a library may not."""

import os
import sys
import warnings

from jaxemb.files.buckets import cache

_CACHE_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_CACHE_LIMITS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(1 << 29),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
}


def keep_compiled_programs() -> None:
    """Has JAX reuse what earlier commands compiled, unless the user has a cache of their own."""
    if "jax" in sys.modules or _CACHE_FOLDER in os.environ:
        return
    os.environ[_CACHE_FOLDER] = str(cache() / "compiled")
    for name, value in _CACHE_LIMITS.items():
        os.environ.setdefault(name, value)
    # A cache that is damaged or cannot be written costs time and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
