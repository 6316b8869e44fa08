"""The terms that all ranks of a run work under. Rank 0's settings hold for everyone; precision is per device."""

from dataclasses import asdict, dataclass, replace

import torch

from potluck.config.process_info import ProcessInfo
from potluck.config.settings import SETTINGS, Settings
from potluck.config.sync_methods import DEFAULT_SYNC
from potluck.distributed.communicator import Communicator
from potluck.hardware.devices import describe
from potluck.hardware.precision import PrecisionChoice, choose
from potluck.utils.log import Notes


@dataclass(frozen=True)
class ResolvedSettings:
    precision: str
    #: Every rank's.
    precisions: list[str]
    sync: str
    accumulate: int
    #: Rank 0's settings, as it was given them.
    main: Settings
    #: Some rank was asked for more than fp32.
    mixed: bool
    #: Some rank runs fp16, so all ranks scale the loss.
    scaled: bool


def resolve_across_ranks(
    mine: Settings, info: ProcessInfo, device: torch.device, comm: Communicator, notes: Notes
) -> ResolvedSettings:
    welcome = info.welcome or {}
    main = Settings(**comm.all_gather_json("potluck.Run()'s settings", welcome.get("settings") or asdict(mine))[0])
    for name in [name for name, setting in SETTINGS.items() if setting.follows_main]:
        if getattr(mine, name) not in (None, getattr(main, name)):
            notes.once(f"{name}={getattr(mine, name)!r} is set aside: every rank follows rank 0's setting.")
    if mine.checkpoint_dir and not main.checkpoint_dir:
        notes.once("checkpoint_dir is set aside: rank 0 writes the checkpoints, and it has none.")
    if main.replicas and info.first_world_size and not info.first_world_size % main.replicas:
        main = replace(main, replicas=_replicas_that_fit(main.replicas, info.first_world_size, comm.size, notes))
    requested = mine.precision or main.precision or "fp32"
    choice = PrecisionChoice("fp32") if requested == "fp32" else choose(requested, describe(device))
    choices = comm.all_gather_json("potluck.Run()'s precision", [requested, choice.precision, choice.note])
    first_here = max(comm.rank - info.local_rank, 0)
    for _, _, note in choices[first_here : first_here + info.local_size]:
        if note:
            notes.once(note)
    return ResolvedSettings(
        precision=choice.precision,
        precisions=[running for _, running, _ in choices],
        sync=_choose_sync(main.sync, info, comm, notes),
        accumulate=main.accumulate or 1,
        main=main,
        mixed=welcome.get("mixed") or any(asked != "fp32" for asked, _, _ in choices),
        scaled=welcome.get("scaled") or any(running == "fp16" for _, running, _ in choices),
    )


def _replicas_that_fit(asked: int, first_size: int, size: int, notes: Notes) -> int:
    """In a pool whose members may have changed. A replica gets no fewer devices than at first, or it might not fit."""
    width = first_size // asked
    count = max((n for n in range(1, asked + 1) if size % n == 0 and size // n >= width), default=1)
    if count != asked:
        notes.once(f"the pool now has {size} device(s), so it trains {count} replica(s) in place of {asked}.")
    return count


def _choose_sync(requested: str | None, info: ProcessInfo, comm: Communicator, notes: Notes) -> str:
    """`auto` is left only where there is a link to measure."""
    if not comm.may_have_peers:
        if requested not in (None, "auto", DEFAULT_SYNC) and not info.machine:
            notes.once(f"sync {requested} is not used: one device sends nothing.")
        return DEFAULT_SYNC
    requested = requested or (DEFAULT_SYNC if info.pool_port is None else "auto")
    if requested == "auto" and info.pool_port is None and (comm.device_group is not None or not info.spans_machines):
        notes.once("sync auto: exact, since the devices are joined directly.")
        return DEFAULT_SYNC
    return requested
