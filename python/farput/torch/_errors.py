"""Puts errors in PyTorch's terms."""

import re
from collections.abc import Sequence

from .. import _torch
from ..errors import Error, PeerFailedError, PeerGoneError


class Naming:
    """Names ranks in a group's errors. Its job's PEs are numbered within the group."""

    def __init__(self, ranks: Sequence[int], world: _torch.Group | None) -> None:
        self._ranks = ranks
        self._world = world

    def __call__(self, error: Error) -> Error:
        """The same error, whose message and `pe` give ranks of the default group."""
        if error.pe is None:
            return error
        message = re.sub(r"\bPE (\d+)", lambda pe: f"rank {self._ranks[int(pe[1])]}", str(error))
        message, rank = message.replace("PEs", "ranks"), self._ranks[error.pe]
        # The member may have gone only because a rank outside this group had died.
        first = self._world.first_failure() if self._world else None
        if isinstance(error, PeerGoneError) and first not in (None, rank):
            return PeerFailedError(f"rank {first} has failed, and then {message}", first, "peer")
        return type(error)(message, rank, error.loss)
