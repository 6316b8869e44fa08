"""Has a pool lose a machine and gain another, for scripts whose loop is another library's."""

import os
import time

from fork_client import kill_this_machine

from potluck.config.process_info import find_process_info
from potluck.distributed import launcher_client


def after_step(step):
    """The first joiner dies at step 3. From step 5 the host waits for the next."""
    place = find_process_info()
    if not place.machine or not os.environ.get("POTLUCK_TEST_CHURN"):
        return
    if place.rank == 0:
        print("step", step, "on", place.world_size, flush=True)
    if place.generation == 0 and place.rank == 1 and step == 3:
        # What it has sent needs a moment to leave the launcher.
        time.sleep(0.3)
        kill_this_machine()
    while place.world_size == 1 and step >= 5 and not is_a_joiner_coming():
        time.sleep(0.05)


def is_a_joiner_coming():
    """A joiner can be ready only after a step's end has served it, so this holds up the step that follows too."""
    messages = launcher_client.messages
    return messages.get("restart") or any(topic.startswith(launcher_client.SIDE_LINE) for topic in list(messages))


def endure(shell, *command, options=(), restarts=False):
    """Gives the host, once it has finished, and the steps that it took with their numbers of ranks."""
    shell.env |= {"POTLUCK_TEST_SILENCE": "3", "POTLUCK_TEST_CHURN": "1"}
    host, invite = shell.host(*options, *command)
    shell.elsewhere("first").join(invite, *command).fails()
    host.wait_for("The others go on").wait_for(" on 1\n")
    shell.elsewhere("second").join(invite, *command).succeeds()
    assert ("starting the script again" in host.err) == restarts, host.err
    lines = [line.split() for line in host.succeeds().out.splitlines() if line.startswith("step ")]
    return host, [(int(words[1]), int(words[3])) for words in lines]
