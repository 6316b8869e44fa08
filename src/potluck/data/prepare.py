"""Checks that the ranks bring the same loader, and makes the prepared one."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from potluck.data import fingerprint
from potluck.data.loader import LoaderContext, PreparedLoader, length_of, read_ahead
from potluck.data.samplers import undo_distribution
from potluck.utils.compat import torch_compat
from potluck.utils.errors import RankMismatchError, SettingError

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
    if context.comm.size == 1:
        return PreparedLoader(loader, context, read_ahead(loader), batch_dim=batch_dim)
    return PreparedLoader(loader, context, *require_same_data(loader, context, spans_machines), batch_dim)


def require_same_data(loader: DataLoader[Any], context: LoaderContext, spans_machines: bool) -> tuple[int, bool]:
    """Gives the most batches that any rank reads ahead, and whether any keeps its workers."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    facts = {"number of samples": length_of(loader.dataset), "batch_size": loader.batch_size}
    if is_stream:
        facts["num_workers (which orders a stream)"] = loader.num_workers
    reports = context.comm.all_gather_json(
        "run.prepare(loader)", [facts, read_ahead(loader), loader.persistent_workers]
    )
    main = reports[0][0]
    for rank, (theirs, *_) in enumerate(reports):
        for name, value in main.items():
            if theirs.get(name) != value:
                raise RankMismatchError(
                    f"different data on ranks 0 and {rank}: a loader's {name} is {value} on rank 0 and "
                    f"{theirs.get(name)} on rank {rank}. {_FIX}",
                    rank,
                )
    if not is_stream and main["number of samples"] and (spans_machines or fingerprint.is_plain(loader.dataset)):
        _compare_samples(loader.dataset, context, spans_machines)
    return max(report[1] for report in reports), any(report[2] for report in reports)


def _compare_samples(dataset: Any, context: LoaderContext, spans_machines: bool) -> None:
    difference = fingerprint.first_difference(dataset, context.comm, exhaustive=spans_machines)
    if difference is None:
        return
    what = "different data on ranks 0 and {}: sample {} is not the same.".format(*difference)
    seed = "Data that is drawn or split at random needs a seed, or must come after potluck.Run()."
    if spans_machines:
        raise RankMismatchError(f"{what} {_FIX} {seed}", difference[0])
    # One machine's ranks read the same files, so this is random data, which may well be meant.
    context.notes.once(f"{what} {seed}")
