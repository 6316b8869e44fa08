"""Each drawn loop gives plain PyTorch's weights or a message of Potluck's. `POTLUCK_TEST_LOOPS=300` draws more."""

import os
import random

import pytest
from scenarios import drawn_loops

EACH = 10


@pytest.mark.parametrize("first", range(0, int(os.environ.get("POTLUCK_TEST_LOOPS", 2 * EACH)), EACH))
def test_drawn_loops(shell, first):
    chance, end = random.Random(first), first + EACH
    shares = [chance.randint(1, 4) for _ in range(chance.randint(2, 3))]
    options = "--cpu", "--virtual", len(shares), "--shares", ",".join(map(str, shares))
    while first < end:
        process = shell.potluck("launch", *options, drawn_loops.__file__, first, end)
        status = process.popen.wait(200)
        print(process.out)
        if not status:
            assert process.out.count("outcome") == end - first
            return
        first += process.out.count("outcome")
        assert not drawn_loops.draw(first).is_right, process.out + process.err
        # After an error of torch's own, the last line gives the cause and the fix.
        assert process.err.splitlines()[-1].startswith("potluck: "), process.err
        print("outcome an error")
        first += 1
