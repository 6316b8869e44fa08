"""What Potluck raises. A message names the cause and the fix."""


class PotluckError(RuntimeError):
    """A request that cannot be honoured. The message names the cause and the fix."""


class SettingError(PotluckError, ValueError):
    """A setting or an argument with a value that is not allowed."""


class RankMismatchError(PotluckError):
    """A rank's model, optimizer or data is not rank 0's. A pool's host turns that rank's machine away."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class PeerLostError(PotluckError):
    """Another rank went away. Its own failure is the cause, so this is shown only as a last resort."""


class PoolEndedError(PeerLostError):
    """The launcher has cut this rank off from the others."""

    def __init__(self) -> None:
        super().__init__("the pool has ended.")


class RankLostError(PoolEndedError):
    """A collective has ended without these ranks, whose machines are gone. The other ranks can still talk.

    `ranks` is empty after a sum that went through rank 0, since the others cannot tell which they are.
    """

    def __init__(self, ranks: frozenset[int]) -> None:
        super().__init__()
        self.ranks = ranks
