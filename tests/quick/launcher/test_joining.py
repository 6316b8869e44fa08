"""`potluck join INVITE` with no script: which files leave the host, and what the joiner accepts."""

import asyncio
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import Shell, posix_only

from potluck.distributed.pool import acceptor
from potluck.distributed.pool.invite import FINGERPRINT_SIZE, SECRET_SIZE, Invite, url_of_any
from potluck.distributed.pool.paths import is_portable
from potluck.launcher import fetch, pooled, shared_files
from potluck.launcher.fetch import Listing
from potluck.launcher.job import Job
from potluck.launcher.join import read_invite
from potluck.utils.errors import PotluckError

SCRIPT = """
import sys, potluck, helper
run = potluck.Run()
print(helper.WORD, open(sys.argv[2]).read(), run.mean(run.rank))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def elsewhere(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("joiner")) as shell:
        yield shell


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in found if "__pycache__" not in path.parts)


def test_one_line_joins_after_consent(shell, elsewhere):
    write({"train.py": SCRIPT, "helper.py": "WORD = 'hello'", "data/é.txt": "rows", ".env": "KEY", "empty": ""})
    host, invite = shell.host("--invite-file", "invite.txt", "train.py", "--data", Path("data/é.txt").absolute())
    assert host.out.split() == ["potluck", "join", invite]
    asking = elsewhere.join(invite)
    assert "Add --yes" in asking.error()
    assert "data/é.txt" in asking.err
    assert "python train.py --data 'data/é.txt'" in asking.err
    assert not list(elsewhere.folder.glob("potluck-*"))
    assert elsewhere.join(invite, "--yes").succeeds().out == "hello rows 0.5\n"
    (folder,) = elsewhere.folder.glob("potluck-*")
    assert files_in(folder) == ["data/é.txt", "empty", "helper.py", "train.py"]
    host.succeeds()


@posix_only
def test_the_question_a_changed_file_and_a_link_in_the_way(shell, elsewhere):
    write({"train.py": "", "data/rows": "1"})
    _, invite = shell.host("train.py")

    def answer(text):
        keyboard, terminal = os.openpty()
        os.write(keyboard, text)
        command = sys.executable, "-m", "potluck", "join", invite
        done = subprocess.run(command, cwd=elsewhere.folder, stdin=terminal, capture_output=True, text=True)
        os.close(keyboard)
        os.close(terminal)
        assert done.returncode == 1
        return done.stderr

    assert "you did not agree" in answer(b"\n")
    write({"data/rows": "2"})
    assert "data/rows has changed since the host started" in answer(b"y\n")
    (folder,) = elsewhere.folder.glob("potluck-*")
    assert files_in(folder) == []
    (folder / "data").symlink_to(elsewhere.folder)
    assert "goes through a link" in answer(b"yes\n")


def test_missing_packages_are_named_before_anything_is_fetched(shell, elsewhere):
    optional = "try:\n    import an_optional_one\nexcept ImportError:\n    pass"
    write({"train.py": f"import os, torch, helper\n{optional}", "helper.py": "from not_installed.sub import x"})
    host, invite = shell.host("train.py")
    assert elsewhere.join(invite, "--yes").error().endswith("-m pip install not_installed")
    host.wait_for("cannot take part: it lacks not_installed.")
    assert not list(elsewhere.folder.glob("potluck-*"))


@posix_only
@pytest.mark.parametrize("with_git", [False, True])
def test_hidden_ignored_and_private_files_stay_home(with_git):
    shared = ["keep.log", "sub/b.py", "train.py"]
    home = [".env", ".ssh/id", "sub/.key", "a.log", "out/x", "sub/own", "env/pyvenv.cfg", "env/x", "saved/w", "invite"]
    write({**dict.fromkeys(shared + home, ""), ".gitignore": "*.log\n!keep.log\nout/\n!\n", "sub/.gitignore": "/own"})
    Path("link").symlink_to(".env")
    Path("folder").symlink_to(".ssh")
    if with_git:
        if not shutil.which("git"):
            pytest.skip("needs git")
        subprocess.run(["git", "init", "-q"], check=True)
        write({".git/info/exclude": "notes.txt", "notes.txt": ""})
    listing = shared_files.list_shared_files(Job("train.py", ["--log=a.log", "sub"]), ["saved", "invite"]).listing
    assert sorted(name for name, _, _ in listing["files"]) == shared
    assert listing["withheld"] == ["a.log"]


def offered(*chosen):
    files = shared_files.list_shared_files(Job("train.py"), [], chosen)
    return [name for name, _, _ in files.listing["files"]], files.advice()


def test_the_script_is_always_offered_and_the_host_chooses_what_else(monkeypatch):
    """Case 62."""
    trainers = ["out/checkpoint-5/trainer_state.json", "out/checkpoint-5/model.safetensors"]
    write(
        {"train.py": "import helper", ".gitignore": "ignored", **dict.fromkeys(["helper.py", "ignored", *trainers], "")}
    )
    write({"data/small": "", "notes": ""})
    with open("data/big", "wb") as file:
        file.truncate(shared_files.MOST_BYTES + 1)
    names, advice = offered()
    assert names == ["helper.py", "notes", "train.py"]
    assert "not offered: data. To offer a file or folder of any size, add --share PATH" in advice
    assert offered("data", "ignored") == (["data/big", "data/small", "helper.py", "ignored", "notes", "train.py"], None)
    with pytest.raises(PotluckError, match="hidden or lies outside"):
        offered(".gitignore")
    monkeypatch.setattr(Path, "home", Path.cwd)
    assert offered() == (["train.py"], None)


def test_a_fetch_goes_on_where_it_stopped(shell, elsewhere):
    write({"train.py": "", "rows": "abc" * 100_000})
    _, text = shell.host("train.py")
    invite, folder = Invite.decode(text), elsewhere.folder.resolve()
    listing = asyncio.run(fetch.read_listing(invite, 10))
    # Not the file's own start, so that the checksum shows whether it was kept.
    fetch._partial(folder, listing.files[0])[0].write_text("cba" * 1000)
    with pytest.raises(PotluckError, match="rows has changed"):
        asyncio.run(fetch.fetch_files(invite, 10, listing, folder))
    fetch._partial(folder, listing.files[0])[0].write_text("abc" * 1000)
    asyncio.run(fetch.fetch_files(invite, 10, listing, folder))
    assert files_in(folder) == ["rows", "train.py"]
    assert (folder / "rows").read_text() == "abc" * 100_000


def test_an_invite_has_every_address_and_the_joiner_finds_the_one_that_answers(shell, monkeypatch):
    def interfaces(*pairs):
        return {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in pairs}

    found = interfaces(("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("wlan0", "192.168.1.5"), ("ts0", "100.64.0.7"))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(found, SimpleNamespace(isup=True)))
    assert acceptor._own_addresses() == ["192.168.1.5", "100.64.0.7"]
    monkeypatch.undo()
    host, text = shell.host(shell.script(""))
    invite = Invite.decode(text)
    several = dataclasses.replace(invite, url=url_of_any(["127.0.0.2", "127.0.0.1"], urlsplit(invite.url).port))
    assert asyncio.run(fetch.read_listing(Invite.decode(several.encode()), 10)).script == "script.py"
    host.kill()
    with pytest.raises(PotluckError, match=r"127.0.0.2:\d+ or ws://127.0.0.1.*--tunnel or --relay"):
        asyncio.run(fetch.read_listing(several, 0))


def test_an_older_potluck_is_told_to_upgrade_on_both_screens(shell, monkeypatch):
    host, invite = shell.host(shell.script(""))
    monkeypatch.setattr(pooled, "PROTOCOL", pooled.PROTOCOL - 1)
    with pytest.raises(PotluckError, match="Upgrade Potluck on the joiner"):
        asyncio.run(fetch.read_listing(Invite.decode(invite), 10))
    host.wait_for("Upgrade Potluck on the joiner")
    assert "Upgrade Potluck on the host" in pooled.why_incompatible({"protocol": pooled.PROTOCOL + 1})


def listing_with(*files, **more):
    listing = {"files": [["a.py", 0, ""], *files], "script": "a.py", "arguments": [], "withheld": [], "packages": {}}
    return json.dumps(listing | more).encode()


@pytest.mark.parametrize(
    "raw",
    [
        *(
            listing_with([name, 1, ""])
            for name in ("../x", "/x", "a/../../x", "C:x", "a\\..\\x", ".bashrc", "a//b", "", "NUL.txt", "x.", "A.py")
        ),
        listing_with(["GIT~1/config", 1, ""]),
        listing_with(["a\x1b[2K", 1, ""]),
        listing_with(["minus", -1, ""]),
        listing_with(script="/bin/other.py"),
        listing_with(packages={"x": "x; rm y"}),
        listing_with(arguments=[1]),
        b"[]",
        b"[" * 100_000,
    ],
    ids=lambda raw: raw[20:70].decode(),
)
def test_a_bad_listing_is_refused(raw):
    assert Listing.parse(listing_with(["sub/b c.py", 1, ""])).size == 1
    with pytest.raises(PotluckError, match=r"refused|malformed"):
        Listing.parse(raw)


@given(st.text("ab./\\: ", max_size=8))
def test_no_portable_path_leaves_its_folder(name):
    import ntpath
    import posixpath

    for system, folder in ((posixpath, "/in/"), (ntpath, "C:\\in\\")):
        assert not is_portable(name) or system.normpath(system.join(folder, name)).startswith(folder)


def test_checkpoints_and_logs_that_the_script_names_stay_home(shell, elsewhere):
    source = "import potluck\npotluck.Run(checkpoint_dir='ckpt', log_to=['log.jsonl', 'tensorboard']).save('best')"
    write({"train.py": source, "data.jsonl": '{"step": 1}', "flagged.jsonl": ""})
    shell.python("train.py").succeeds()
    shutil.copytree("best", "ckpt", dirs_exist_ok=True)
    assert Path("log.jsonl").exists() and files_in(Path("runs")) and files_in(Path("ckpt"))
    _, invite = shell.host("--log-to", "flagged.jsonl", "train.py")
    listed = [line.split()[-1] for line in elsewhere.join(invite).fails().err.splitlines() if line.startswith("  ")]
    assert listed == ["data.jsonl", "train.py"]


def test_a_saved_invite_may_hold_the_whole_command():
    invite = Invite("ws://127.0.0.1:1", bytes(FINGERPRINT_SIZE), bytes(SECRET_SIZE))
    Path("invite.txt").write_text(f"potluck join {invite.encode()}\r\n", encoding="utf-16")
    assert read_invite("invite.txt") == invite


def test_a_second_signal_is_told_in_words():
    assert pooled.summary(asyncio.CancelledError(2)) == "it was stopped."
