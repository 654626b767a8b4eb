"""The folder that `train` and `finetune` work in."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Callable

from jaxemb.files.reading import PathLike
from jaxemb.files.writing import local_path
from jaxemb.storage.run import Run
from jaxemb.verbs.model import Model


def in_run(out: PathLike | None, work: Callable[[Run], Model]) -> Model:
    """Holds the folder for `work`. Without `out`, a temporary one lasts as long as the model."""
    with contextlib.ExitStack() as on_failure:
        if temporary := out is None:
            out = tempfile.mkdtemp(prefix="jaxemb-")
            on_failure.callback(shutil.rmtree, out, ignore_errors=True)
        with (run := Run(local_path(out))).claim():
            model = work(run)
        if temporary:
            weakref.finalize(model, on_failure.pop_all().close)
    return model
