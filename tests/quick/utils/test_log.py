"""The `potluck` logger, `--verbose`, and the log that a failed run leaves."""

import logging
import re
import stat
from pathlib import Path

import pytest
from support.processes import posix_only

from potluck.utils import log

TRAINS = """
    import potluck
    from scenarios.parts import *
    fit(potluck.Run(), mlp(), batches(24, 4))
"""


@pytest.fixture
def logger():
    own = logging.getLogger("potluck")
    handlers = list(own.handlers)
    yield own
    own.setLevel(logging.INFO)
    own.handlers, own.disabled = handlers, False


def test_the_standard_logger_decides_what_is_shown(logger, capsys, caplog):
    logger.addHandler(caplog.handler)
    for level in (logging.INFO, logging.DEBUG, logging.WARNING):
        logger.setLevel(level)
        log.say("100% a note")
        log.debug("a diagnostic")
    assert re.fullmatch(r"(potluck: 100% a note\n){2}potluck: [\d:.]+ a diagnostic\n", capsys.readouterr().err)
    assert [record.levelname for record in caplog.records] == ["INFO", "INFO", "DEBUG"]


def test_a_scripts_own_logging_neither_doubles_nor_silences_a_note(shell):
    source = """
        import logging, logging.config
        from potluck.utils.log import say
        logging.basicConfig(level=logging.DEBUG)
        say("first")
        logging.config.dictConfig({"version": 1})
        logging.disable()
        say("second")
    """
    assert shell.python(shell.script(source)).succeeds().err == "potluck: first\npotluck: second\n"


def test_verbose_shows_dials_members_and_sync_but_no_secret(shell):
    from potluck.distributed.pool.invite import Invite

    script = shell.script(TRAINS)
    host, invite = shell.host("--relay", shell.relay(), "--verbose", "--sync", "local", script)
    joiner = shell.join(invite, "--verbose", script).succeeds()
    for words in ("dialling 127.0.0.1:", "generation 0: ", "rank 0: the link carries", "local sync flushes"):
        assert words in host.succeeds().err
    assert "dialling 127.0.0.1:" in joiner.err and "generation 0: this machine has rank 1" in joiner.err
    for secret in (invite, Invite.decode(invite).room):
        assert secret not in host.err + joiner.err


@posix_only
def test_only_a_failed_run_leaves_a_log(shell):
    shell.env["TMPDIR"] = str(shell.folder)
    quiet = shell.potluck("launch", "--cpu", "--no-progress", shell.script(TRAINS)).succeeds()
    shell.potluck("launch", "--precision", "fp99", shell.script(TRAINS)).error()
    assert quiet.err == "" and not list(Path().glob("*.log"))
    failing = shell.script(TRAINS + "    raise ValueError('a planted fault')")
    failed = shell.potluck("launch", "--cpu", "--virtual", 2, failing).fails()
    path = Path(re.search("potluck: this run's log is (.*)", failed.err)[1])
    assert "connected to 2 ranks" not in failed.err
    for words in ("started rank 1 of 2", "rank 1: connected to 2 ranks", "epoch 2/2", "ValueError: a planted fault"):
        assert words in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
