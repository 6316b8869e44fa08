"""What encoding and merging cost this rank, and so how long a round must last and how high a rank can be afforded."""

from potluck.parallel.balancing.forecast import ROUND_STEPS

#: The part of the time that coding may take: in the script's thread, and in another.
_CODING_USE, _BACKGROUND_USE = 0.025, 0.7
#: Coding on a CPU moves to another thread only if it would stretch a round beyond this.
_SHORT_ROUND_STEPS = ROUND_STEPS / 2
#: A higher rank costs much to find, and gains little.
MOST_RANK = 128
#: On a CPU the rank also follows the time there is: these many values times rank a second, down to a floor.
_CPU_RATE, _LEAST_CPU_RANK = 1e9, 16
#: About what a round's coding costs a CPU for each value.
_CPU_SECONDS = 1.5e-8


class CodingTime:
    def __init__(self) -> None:
        #: In all stacks.
        self.values = 0
        #: The slowest rank's seconds a step; 0 until it is known.
        self.step = 0.0
        # The latest seconds of each piece of work, and whether another thread did it.
        self._coding: dict[tuple[int, bool], tuple[float, bool]] = {}
        # The seconds of a round that each stack's adding calls for.
        self._adding: dict[int, float] = {}

    @property
    def shortest_round(self) -> float:
        """Seconds, if coding is to stay within its part of the time."""
        # A copy, since the other thread adds to it.
        pieces = list(self._coding.values())
        own = sum(seconds for seconds, in_a_thread in pieces if not in_a_thread)
        other = sum(seconds for seconds, in_a_thread in pieces if in_a_thread)
        # The other thread may share a core with the steps. So it takes more only where rounds would be long.
        for_other = max(other / _BACKGROUND_USE, min(other / _CODING_USE, _SHORT_ROUND_STEPS * self.step))
        return own / _CODING_USE + for_other + sum(self._adding.values())

    @property
    def is_cheap_on_a_cpu(self) -> bool:
        """Beside a round's steps."""
        return _CPU_SECONDS * self.values <= _CODING_USE * _SHORT_ROUND_STEPS * self.step

    def note_coding(self, stack: int, merges: bool, seconds: float, in_a_thread: bool) -> None:
        self._coding[stack, merges] = seconds, in_a_thread

    def note_adding(self, stack: int, seconds: float) -> None:
        """Adding a merge to the weights, which the script's thread always does."""
        self._adding[stack] = seconds / _CODING_USE

    def most_cpu_rank(self, seconds: float, is_flush: bool) -> int:
        """For a round of `seconds`."""
        if not is_flush:
            # Time that coding has added to the round buys no higher rank, which would stretch it further.
            seconds = min(seconds, max(ROUND_STEPS * self.step, sum(self._adding.values())))
        return min(max(int(_CPU_RATE * seconds / self.values), _LEAST_CPU_RANK), MOST_RANK)
