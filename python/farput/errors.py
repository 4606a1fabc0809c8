"""farput's exceptions. A wrong argument raises a plain TypeError or ValueError that names it."""

from typing import Literal

Loss = Literal["call", "peer", "team", "context", "job"]


class Error(RuntimeError):
    """A job could not start, or a call failed.

    Attributes:
        pe: The other PE that the error is about, or None.
        loss: What is lost with it: only this "call", all that needs the "peer" `pe`, the
            "team", the "context" with its operations in flight, or the whole "job".
    """

    def __init__(self, message: str, pe: int | None = None, loss: Loss = "call") -> None:
        super().__init__(message)
        self.pe = pe
        self.loss = loss


class InvalidError(Error, ValueError):
    """The call breaks the rule that the message states."""


class UnsupportedError(Error, NotImplementedError):
    """This build, backend or heap cannot do what was asked."""


class HeapFullError(Error, MemoryError):
    """The symmetric heap has no room for an array."""


class MismatchError(Error):
    """PEs differ in a setting, or in a collective call or its arguments."""


class FailedElsewhereError(Error):
    """A collective call failed on PE `pe`, whose own exception gives the cause."""


class PeerGoneError(Error):
    """The call needs PE `pe`, which is no longer in the job."""


class PeerFailedError(PeerGoneError):
    """PE `pe` has died or cannot be reached."""


class PeerFinishedError(PeerGoneError):
    """PE `pe` has finished or left."""


class TeamLostError(Error):
    """The team is out of step, or a member has destroyed it."""


class TimedOutError(Error, TimeoutError):
    """A deadline has passed. `pe` is the PE that was late, if that is known."""


class LeftError(Error):
    """This PE has left the job."""


class StartError(Error):
    """The job cannot start."""


class SettingError(StartError, ValueError):
    """A setting is misspelt, or has a value that it cannot have."""


class DeviceError(Error):
    """Kernels could not be compiled, or a kernel's bad call has stopped the device."""


class SlowNetworkWarning(RuntimeWarning):
    """The job runs over TCP, though this machine has an active RDMA port."""
