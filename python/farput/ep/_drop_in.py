"""Standing in for DeepEP."""

import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("drop_in")


def provide_deep_ep() -> None:
    """Makes `import deep_ep` give farput's, even where DeepEP is installed.

    It puts a folder first on `sys.path`, so it also holds in workers that `multiprocessing` starts
    afterwards. Call it before importing the engine.
    """
    loaded = sys.modules.get("deep_ep")
    if loaded and getattr(loaded, "__file__", None) != str(FOLDER / "deep_ep.py"):
        raise RuntimeError("another deep_ep is imported already: call provide_deep_ep() earlier")
    if sys.path[:1] != [str(FOLDER)]:
        sys.path.insert(0, str(FOLDER))
