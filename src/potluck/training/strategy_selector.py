"""Settles a run's strategy: at once if it was named, and else with the first model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck.data.loader import Table
from potluck.hardware.autocast import AUTOCAST_DTYPES
from potluck.parallel.balancing.topology import Roster
from potluck.parallel.balancing.tuner import Steering
from potluck.parallel.reducer import Replicas
from potluck.parallel.resolved_settings import Terms
from potluck.parallel.strategies.base import Layout, Wishes
from potluck.utils.errors import SettingError


class Arranger:
    def __init__(self, table: Table, terms: Terms, roster: Roster, steering: Steering, replicas: Replicas) -> None:
        self._table = table
        self._terms = terms
        self._roster = roster
        self._steering = steering
        self._replicas = replicas
        self._is_settled = terms.main.strategy not in (None, "auto")
        asked, size = terms.main.replicas, table.group.size
        if asked and size % asked:
            raise SettingError(
                f"replicas is {asked}, which does not divide the run's {size} device(s). "
                f"Use one of {', '.join(str(n) for n in range(1, size + 1) if size % n == 0)}."
            )
        if terms.main.strategy and self._is_settled:
            self._adopt(terms.main.strategy, says=True)

    @property
    def may_divide(self) -> bool:
        is_choosing = self._terms.main.strategy == "auto" and not self._is_settled
        return self._replicas.layout.is_divided or (is_choosing and self._table.group.size > 1)

    def wishes_for(
        self,
        model: nn.Module,
        loaders: Sequence[DataLoader[Any]],
        optimizers: Sequence[Optimizer],
        dtype: torch.dtype | None,
        placement: Mapping[str, int] | None,
    ) -> Wishes:
        """The first model with weights settles the strategy."""
        table, terms = self._table, self._terms

        @functools.cache
        def fitting() -> Any:
            # Late, since tracing imports much of torch.
            from potluck.parallel.footprint.fitting import Fitting

            return Fitting(model, loaders, optimizers, dtype, terms, self._roster)

        if not self._is_settled and next(model.parameters(), None) is not None:
            self._is_settled = True
            if table.cursor.open or table.cursor.backwards:
                self._adopt("replicate", says=True)
            elif placement is not None:
                self._adopt("split", says=True)
            elif terms.main.strategy == "auto":
                name, note = table.group.meet_json("strategy auto", None if table.group.rank else fitting().choose())[0]
                table.notes.once(note)
                self._adopt(name, says=False)
            else:
                self._adopt("replicate", says=True)
        if placement is not None and self._replicas.layout.name != "split":
            table.notes.once(f"placement is set aside: it is for split, and this is {self._replicas.layout.name}.")
        return Wishes(dtype, placement, lambda: fitting().activations())

    def _adopt(self, name: str, says: bool) -> None:
        group, notes, main = self._table.group, self._table.notes, self._terms.main
        copies = main.replicas or 1
        if name == "replicate" or copies == group.size:
            if says and name != "replicate" and self._table.device.type == "xla":
                notes.once(f"strategy {name} is set aside: on a TPU, every chip holds the whole model.")
            elif says and name != "replicate":
                fix = "Add devices" if group.size == 1 else "Lower --replicas"
                notes.once(
                    f"strategy {name} has one device to a copy, which holds the whole model. {fix} to divide it."
                )
            elif says and main.replicas not in (None, group.size):
                notes.once("replicas is set aside: under replicate each device is one. Add --strategy shard or split.")
            return
        if main.sync in ("compressed", "local"):
            notes.once(f"sync {main.sync} is set aside: {name} is always exact. It works with --strategy replicate.")
        if self._roster.is_pool and name == "shard":
            notes.once("shard sends the whole model three times a step. On a slow link, split is much faster.")
        if self._roster.is_pool and main.checkpoint_dir is None:
            notes.once(f"under {name}, losing a machine loses its part of the model. Add --checkpoint-dir.")
        self._steering.hold_still()
        self._replicas.lay_out(self._build(name, copies))

    def _build(self, name: str, copies: int) -> Layout:
        table = self._table
        if name == "shard":
            # Late, since FSDP takes a second to import.
            from potluck.parallel.strategies.shard import Shard

            return Shard(table.group, table.device, copies)
        from potluck.parallel.strategies.split.strategy import Split

        table.proportions.current = (1.0,) * copies
        halves = [AUTOCAST_DTYPES.get(precision) for precision in self._terms.precisions]
        return Split(table.group, table.device, copies, self._roster.first_shares, halves, table.notes)
