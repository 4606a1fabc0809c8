"""One-sided communication (put, get, atomics, signals, collectives) from GPU kernels and hosts.

A job is a set of *processing elements* (PEs). Each has symmetric arrays with the same layout,
which the others read and write without its taking part:

    with farput.start() as job:
        inbox = job.zeros(4, "float32")
        job.put(inbox, numpy.ones(4, "float32"), (job.pe + 1) % job.size)
        job.barrier()
        print(numpy.asarray(inbox))

Run that with `farput run -n 2 python program.py`. `help(farput.Job)` lists the calls.
"""

from ._farput import FEATURES, Array, Device, Job, Team, __version__
from ._installation import get_include
from ._start import spawn, start
from .errors import (
    DeviceError,
    Error,
    FailedElsewhereError,
    HeapFullError,
    InvalidError,
    LeftError,
    MismatchError,
    PeerFailedError,
    PeerFinishedError,
    PeerGoneError,
    SettingError,
    SlowNetworkWarning,
    StartError,
    TeamLostError,
    TimedOutError,
    UnsupportedError,
)

__all__ = [
    "FEATURES",
    "Array",
    "Device",
    "DeviceError",
    "Error",
    "FailedElsewhereError",
    "HeapFullError",
    "InvalidError",
    "Job",
    "LeftError",
    "MismatchError",
    "PeerFailedError",
    "PeerFinishedError",
    "PeerGoneError",
    "SettingError",
    "SlowNetworkWarning",
    "StartError",
    "Team",
    "TeamLostError",
    "TimedOutError",
    "UnsupportedError",
    "__version__",
    "get_include",
    "spawn",
    "start",
]
