"""Finds a folder's files, without those that are hidden, ignored by git, or no part of a project."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from potluck.config.checkpoint_files import STATE, TENSORS
from potluck.distributed.pool.paths import is_portable

_NEVER_WANTED = ("__pycache__", "node_modules")
_TENSORBOARD_LOG = "events.out.tfevents."
_IgnoreRules = list[tuple[Path, GitIgnoreSpec]]


def walk(folder: Path, rules: _IgnoreRules | None, private: set[Path]) -> Iterator[Path]:
    """Without `rules`, no .gitignore counts."""
    rules = None if rules is None else rules + _rules_in(folder)
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            if path in private or path.resolve() != path or not is_portable(path.name) or path.name in _NEVER_WANTED:
                continue
            if _is_hidden_on_windows(path) or _is_ignored(path, is_folder, rules or []):
                continue
            if is_folder and not _is_environment_or_checkpoint(path):
                yield from walk(path, rules, private)
            elif path.is_file() and os.access(path, os.R_OK) and not path.name.startswith(_TENSORBOARD_LOG):
                yield path


def _is_environment_or_checkpoint(folder: Path) -> bool:
    signs = ("pyvenv.cfg",), ("conda-meta",), (STATE, TENSORS), ("trainer_state.json",)
    return any(all((folder / name).exists() for name in names) for names in signs)


def _is_hidden_on_windows(path: Path) -> bool:
    return bool(getattr(path.lstat(), "st_file_attributes", 0) & 2)


def _rules_in(folder: Path) -> _IgnoreRules:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    rules = []
    for line in lines:
        # git skips a malformed pattern too.
        with contextlib.suppress(ValueError):
            GitIgnoreSpec.from_lines([line])
            rules.append(line)
    return [(folder, GitIgnoreSpec.from_lines(rules))]


def rules_above(root: Path) -> _IgnoreRules:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    return [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_in(folder)]


def _is_ignored(path: Path, is_folder: bool, rules: _IgnoreRules) -> bool:
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder) for base, spec in reversed(rules))
    return next((verdict.include for verdict in verdicts if verdict.include is not None), False)


def ignored_by_git(root: Path, names: list[str]) -> list[str]:
    """Only git knows the user's global and per-clone rules. .gitignore holds even where git is absent."""
    command = "git", "check-ignore", "--no-index", "--stdin", "-z"
    try:
        done = subprocess.run(command, cwd=root, input="\0".join(names).encode(), capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return done.stdout.decode(errors="replace").split("\0")
