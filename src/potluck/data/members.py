"""What a loader needs from a pool whose members change while the script runs."""

from typing import Any, Protocol

from potluck.data.loader_pass import LoaderPass
from potluck.data.shares import Share


class Members(Protocol):
    @property
    def changes(self) -> int:
        """How many times the ranks have been numbered anew."""

    def before_batch(self, loop: LoaderPass, can_cut: bool) -> bool:
        """Whether the pass has been set back, and must be opened again. `can_cut`: it can open in mid-batch."""

    def is_stale(self, loop: LoaderPass, share: Share) -> bool:
        """Whether the batch that has just been loaded must be cut anew, for other members."""

    def change(self, loop: LoaderPass) -> dict[str, Any]:
        """Collective, before the pass is opened again. Gives this rank's generators at the pass's position."""
