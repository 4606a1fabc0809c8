"""Where the package's files are, and how it was installed."""

import json
import shlex
import warnings
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ._farput import FEATURES
from .errors import SlowNetworkWarning


def get_include() -> str:
    """The folder that holds `farput/device.hpp`, for a compiler's `-I`."""
    return str(Path(__file__).parent / "include")


def warn_of_slow_network(warning: str | None) -> None:
    """Passes on the library's warning, with the command that adds the backends for RDMA."""
    if warning is None:
        return
    wanted = {"ibverbs", "libfabric"}
    if not wanted <= set(FEATURES):
        features = ",".join(sorted(wanted | set(FEATURES) - {"cuda", "ipc", "tcp"}))
        command = "pip install --force-reinstall --no-cache-dir --config-settings".split()
        warning += f". To add them, run: {shlex.join([*command, f'features={features}', source()])}"
    warnings.warn(warning, SlowNetworkWarning, stacklevel=3)


def source() -> str:
    """The checkout or repository that pip built the package from. A wheel does not tell."""
    # This takes longer to import than all of farput.
    from importlib import metadata

    found = next(iter(metadata.distributions(name="farput")), None)
    origin = json.loads((found and found.read_text("direct_url.json")) or "{}")
    if "vcs_info" in origin:
        return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
    if "dir_info" in origin:
        return unquote(urlsplit(origin["url"]).path)
    return "PATH_OF_FARPUTS_SOURCE"
