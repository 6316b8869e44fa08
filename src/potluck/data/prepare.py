"""Checks that the ranks bring the same loader, and makes the prepared one."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from potluck.data import fingerprint
from potluck.data.context import LoaderContext
from potluck.data.fingerprint import Probe
from potluck.data.loader import PreparedLoader, length_of, read_ahead
from potluck.data.samplers import undo_distribution
from potluck.utils import wire
from potluck.utils.compat import torch_compat
from potluck.utils.errors import RankMismatchError, SettingError
from potluck.utils.log import Notes
from potluck.utils.text import printable

_FEW_SAMPLES = 256
_SIZE = "number of samples"
_FIX = "Give every machine the same files and the same script arguments."


def prepare_loader(
    loader: DataLoader[Any], context: LoaderContext, spans_machines: bool, batch_dim: Any = None
) -> PreparedLoader:
    if isinstance(loader, PreparedLoader):
        return loader
    if torch_compat.keeps_own_iterator(loader):
        raise SettingError(
            f"this {type(loader).__name__} keeps one iterator running, whose batches Potluck cannot divide or resume. "
            "To keep the workers from epoch to epoch, use a plain DataLoader with persistent_workers=True."
        )
    if batch_dim is not None and (loader.batch_sampler is not None or context.micro_batches.count > 1):
        raise SettingError(
            "batch_dim is for a loader with batch_size=None, and does not work with micro_batches. With a batch_size, "
            "each rank collates its own samples, in any layout: leave batch_dim out."
        )
    undo_distribution(loader, context.notes)
    if not getattr(loader, "in_order", True):
        context.notes.once("a loader's in_order=False is set aside: each batch must stay paired with its share.")
    if context.comm.size == 1 and context.comm.prepared is None:
        return PreparedLoader(loader, context, read_ahead(loader), batch_dim=batch_dim)
    return PreparedLoader(loader, context, *require_same_data(loader, context, spans_machines), batch_dim)


def require_same_data(loader: DataLoader[Any], context: LoaderContext, spans_machines: bool) -> tuple[int, bool]:
    """Gives the most batches that any rank reads ahead, and whether any keeps its workers."""
    comm, is_stream = context.comm, isinstance(loader.dataset, IterableDataset)
    spans_machines = spans_machines or comm.is_elastic
    facts = {_SIZE: length_of(loader.dataset), "batch_size": loader.batch_size}
    if is_stream:
        facts["num_workers (which orders a stream)"] = loader.num_workers
    reports = comm.all_gather_json("run.prepare(loader)", [facts, read_ahead(loader), loader.persistent_workers])
    for rank, (theirs, *_) in enumerate(reports):
        _compare_facts(reports[0][0], theirs, rank)
    mine = None
    if not is_stream and (size := facts[_SIZE]) and (spans_machines or fingerprint.is_plain(loader.dataset)):
        mine = list(fingerprint.probe(loader.dataset, exhaustive=spans_machines))
        main, *others = map(wire.decode, comm.all_gather_bytes("run.prepare's look at data", wire.encode(mine)))
        for rank, theirs in enumerate(others, start=1):
            _compare_samples(Probe(*main), Probe(*theirs), size, rank, context.notes, spans_machines)
    if comm.prepared is not None:
        comm.prepared.append(("loader", [facts, mine]))
    return max(report[1] for report in reports), any(report[2] for report in reports)


def compare_prepared(main: Any, theirs: Any, rank: int, notes: Notes) -> None:
    """For two entries of `Communicator.prepared`."""
    _compare_facts(main[0], theirs[0], rank)
    if main[1] is not None and theirs[1] is not None:
        _compare_samples(Probe(*main[1]), Probe(*theirs[1]), main[0][_SIZE], rank, notes, spans_machines=True)


def shortened(entry: Any) -> Any:
    """Such an entry with few samples, for when others wait while it is sent."""
    facts, probe = entry
    return [facts, probe and [probe[0][:_FEW_SAMPLES], probe[1]]]


def _compare_facts(main: dict[str, Any], theirs: dict[str, Any], rank: int) -> None:
    for name, value in main.items():
        if theirs.get(name) != value:
            raise RankMismatchError(
                f"different data on ranks 0 and {rank}: a loader's {name} is {value} on rank 0 and "
                f"{theirs.get(name)} on rank {rank}. {_FIX}",
                rank,
            )


def _compare_samples(main: Probe, theirs: Probe, size: int, rank: int, notes: Notes, spans_machines: bool) -> None:
    if spans_machines and (left_out := main.left_out | theirs.left_out):
        field, why = next(iter(left_out.items()))
        notes.once(
            printable(f"{field} is not compared between the machines, since {why}. Make sure that it is the same.")
        )
    if (index := fingerprint.first_difference(main, theirs, size)) is None:
        return
    what = f"different data on ranks 0 and {rank}: sample {index} is not the same."
    seed = "Data that is drawn or split at random needs a seed, or must come after potluck.Run()."
    if spans_machines:
        raise RankMismatchError(f"{what} {_FIX} {seed}", rank)
    # One machine's ranks read the same files, so this is random data, which may well be meant.
    notes.once(f"{what} {seed}")
