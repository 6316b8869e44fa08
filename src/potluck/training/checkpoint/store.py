"""A folder of checkpoints. None is ever overwritten: a new one appears whole, and only then an old one goes."""

import contextlib
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from potluck.config.checkpoint_files import MANIFEST, STATE, TENSORS
from potluck.training.checkpoint.encoding import leaves_weights_out
from potluck.utils import atomic, long_paths
from potluck.utils.checksum import checksum_of
from potluck.utils.errors import PotluckError
from potluck.utils.log import say

#: Format 2 may leave out frozen weights. A checkpoint that leaves out none is of format 1.
FORMAT = 2
_NAME = re.compile(r"(\d{6,})-step\d+")
_LONGEST_INSIDE = 50
_SCRAP = ".potluck-scrap-"


class _DamageError(Exception):
    pass


class CheckpointStore:
    """Writes, verifies, reads and prunes the checkpoints in one folder. Only rank 0 uses it."""

    def __init__(self, folder: str) -> None:
        self.folder = long_paths.with_room(folder, _LONGEST_INSIDE)
        self._damaged: set[Path] = set()

    def require_writable(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise PotluckError(
                f"cannot write checkpoints in {self.folder}: {error.strerror}. Choose another."
            ) from None

    def write(self, step: int, outline: Any, tensors: Mapping[str, Tensor], keep: int) -> Path:
        has_nan = any(map(_has_nan, (tensor for name, tensor in tensors.items() if name.startswith("model "))))
        try:
            self._sweep()
            with atomic.draft(self._scrap()) as draft:
                _write_files(draft, outline, tensors, has_nan)
                earlier = self._newest_first()
                final = self.folder / f"{_number(earlier[0]) + 1 if earlier else 1:06}-step{step}"
                atomic.publish(draft, final)
        except (OSError, safetensors.SafetensorError) as error:
            raise PotluckError(
                f"could not save step {step} in {self.folder}: {getattr(error, 'strerror', None) or error}. "
                "Earlier checkpoints are untouched. Free some space, or choose another folder."
            ) from None
        if has_nan and (good := self._newest_without_nan()) is not None:
            if good == earlier[0]:
                say(f"the weights of step {step} hold NaN. The last checkpoint without it is kept: {good}.")
            earlier.remove(good)
        self._prune(earlier, keep - 1)
        return final

    def read_newest(self) -> tuple[Path, Any, dict[str, Tensor]] | None:
        """The newest sound checkpoint, its outline and its tensors, which are mapped; None if there never was one."""
        is_single = _NAME.fullmatch(self.folder.name) or (self.folder / TENSORS).exists()
        faults: list[str] = []
        for path in [self.folder] if is_single and not self._newest_first() else self._newest_first():
            try:
                _verify(path)
            except _DamageError as damage:
                self._damaged.add(path)
                faults.append(f"{path} is damaged: {damage}.")
                continue
            for fault in faults:
                say(f"{fault} Using {path.name} instead.")
            if _is_marked_nan(path) and (good := self._newest_without_nan()) is not None:
                say(f"the weights in {path} hold NaN. To go on from {good.name}, remove the later checkpoints.")
            return path, json.loads((path / STATE).read_bytes()), safetensors.torch.load_file(path / TENSORS)
        if faults:
            raise PotluckError(
                f"{' '.join(faults)} No sound checkpoint is left: restore a copy, or use another folder."
            )
        return None

    def _newest_first(self) -> list[Path]:
        found = [path for path in self.folder.glob("*-step*") if _NAME.fullmatch(path.name) and path.is_dir()]
        return sorted(found, key=_number, reverse=True)

    def _newest_without_nan(self) -> Path | None:
        sound = (path for path in self._newest_first() if path not in self._damaged and _is_ours(path))
        return next((path for path in sound if not _is_marked_nan(path)), None)

    def _prune(self, earlier: list[Path], keep: int) -> None:
        """One that is damaged or of a newer format does not count, and is left for the user to look at."""
        for path in [path for path in earlier if path not in self._damaged and _is_ours(path)][keep:]:
            # Renamed first, so that a half-removed checkpoint is never seen.
            with contextlib.suppress(OSError):
                path.rename(self._scrap())
        self._sweep()

    def _scrap(self) -> Path:
        return self.folder / f"{_SCRAP}{secrets.token_hex(4)}"

    def _sweep(self) -> None:
        for path in self.folder.glob(f"{_SCRAP}*"):
            shutil.rmtree(path, ignore_errors=True)


def _write_files(folder: Path, outline: Any, tensors: Mapping[str, Tensor], has_nan: bool) -> None:
    folder.mkdir(parents=True)
    safetensors.torch.save_file(separate(tensors), folder / TENSORS)
    (folder / STATE).write_text(json.dumps(outline), encoding="utf-8")
    shutil.copymode(folder / STATE, folder / TENSORS)
    files = {name: checksum_of(folder / name) for name in (STATE, TENSORS)}
    manifest = {"format": 2 if leaves_weights_out(outline) else 1, "sha256": files} | (
        {"has_nan": True} if has_nan else {}
    )
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _has_nan(tensor: Tensor) -> bool:
    """Not infinity, which masks hold. torch cannot search its 8-bit floats."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and bool(tensor.numel() and tensor.max().isnan())


def _is_marked_nan(path: Path) -> bool:
    return bool(json.loads((path / MANIFEST).read_bytes()).get("has_nan"))


def _number(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _manifest(path: Path) -> tuple[int, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        return int(manifest["format"]), manifest.get("sha256")
    except (OSError, ValueError, KeyError, TypeError):
        raise _DamageError(f"{MANIFEST} is missing or unreadable") from None


def _is_ours(path: Path) -> bool:
    try:
        return _manifest(path)[0] <= FORMAT
    except _DamageError:
        return False


def _verify(path: Path) -> None:
    version, checksums = _manifest(path)
    if version > FORMAT:
        raise PotluckError(f"{path} has the newer format {version}, and this Potluck reads {FORMAT}. Upgrade Potluck.")
    for name in (STATE, TENSORS):
        try:
            checksum = checksum_of(path / name)
        except OSError as error:
            raise _DamageError(f"{name} cannot be read ({error.strerror})") from None
        if not isinstance(checksums, dict) or checksums.get(name) != checksum:
            raise _DamageError(f"{name} does not match its checksum")


def separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only contiguous tensors that share no memory."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage()
        is_own = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes
        storages.add(storage.data_ptr())
        separate[name] = tensor if is_own else tensor.clone()
    return separate
