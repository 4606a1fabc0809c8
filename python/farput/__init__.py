"""One-sided communication (put, get, atomics, signals, collectives) from GPU kernels and hosts."""

from ._farput import Job, __version__
from ._start import start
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
    "TeamLostError",
    "TimedOutError",
    "UnsupportedError",
    "__version__",
    "start",
]
