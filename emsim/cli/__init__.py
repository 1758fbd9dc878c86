"""The `emsim` command."""

import atexit
import gc
import sys

from emsim.cli.commands import main

__all__ = ["main", "run"]


def run() -> None:
    """Run the command with garbage collection deferred.

    Importing Numba and SciPy creates many objects and no garbage, and scanning them takes a third of the start-up time.
    """
    gc.set_threshold(500_000)
    atexit.register(_skip_final_collection)
    main()


def _skip_final_collection() -> None:
    """Triton, which torch's optimisers import, prints a leak report unless the final collection frees its types."""
    if "triton" not in sys.modules:
        gc.freeze()
