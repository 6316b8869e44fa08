"""A deep model repeats one block. So three are traced, and the middle one's record stands for all the others."""

import dataclasses
from dataclasses import dataclass

from torch import nn

from potluck.parallel.footprint.records import FOREVER, TensorLifetime, Trace
from potluck.parallel.strategies.split.stages import partition_model

TRACED = 3
_FEWEST_WORTH_IT = 6


def find_repeats(model: nn.Module) -> tuple[str, nn.ModuleList] | None:
    """The longest list whose blocks are alike, and share no weights."""
    units, found = set(map(id, partition_model(model).units.values())), []
    for name, blocks in model.named_modules():
        if isinstance(blocks, nn.ModuleList) and len(blocks) >= _FEWEST_WORTH_IT and units.issuperset(map(id, blocks)):
            kinds = {(type(block), *((p.shape, p.requires_grad) for p in block.parameters())) for block in blocks}
            if len(kinds) == 1 and len(list(blocks.parameters())) == len(blocks) * len(list(blocks[0].parameters())):
                found.append((name, blocks))
    return max(found, key=lambda pair: len(pair[1]), default=None)


@dataclass(frozen=True)
class _Span:
    """Operations, from one block's first to the next one's."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def repeated(trace: Trace, name: str, count: int) -> Trace:
    """The trace of `count` blocks in the list `name`. It raises ValueError unless each block ran in its turn."""
    first, middle, last = (f"{name}.{number}".lstrip(".") for number in range(TRACED))
    units, copies = [operation.unit for operation in trace.operations], count - 2
    forward = _Span(units.index(middle), units.index(last))
    backward = _Span(units.index(middle, trace.turn), units.index(first, trace.turn))
    if min(forward.length, backward.length) <= 0:
        raise ValueError("the blocks did not run in order")

    def named(text: str | None, copy: int) -> str | None:
        for own, number in ((middle, 1 + copy), (last, count - 1)):
            if text is not None and f"{text}.".startswith(f"{own}."):
                return f"{name}.{number}".lstrip(".") + text.removeprefix(own)
        return text

    def moment(time: int, copy: int, reach: int) -> int:
        """As seen from one copy of the middle block, whose tensors may die up to `reach` blocks away."""
        if time == FOREVER or time < forward.start:
            return time
        if time <= min(forward.stop + reach * forward.length, trace.turn):
            return time + copy * forward.length
        time, added = time + (copies - 1) * forward.length, (copies - 1) * forward.length
        if time - added < backward.start - reach * backward.length:
            return time
        is_near = time - added <= backward.stop + reach * backward.length
        return time + (copies - 1 - copy * is_near) * backward.length

    def moved(life: TensorLifetime, copy: int, reach: int) -> TensorLifetime:
        born, died = moment(life.born, copy, reach), moment(life.died, copy, reach)
        return TensorLifetime(
            life.size, born, named(life.unit, copy), died, named(life.gradient_of, copy), life.is_cast
        )

    lives: list[TensorLifetime] = []
    for life in trace.lives:
        if any(span.start <= life.born < span.stop for span in (forward, backward)):
            lives += [moved(life, copy, reach=1) for copy in range(copies)]
        else:
            lives.append(moved(life, copies - 1 if forward.stop <= life.born < backward.start else 0, reach=0))
    order = [(_Span(0, forward.start), 0), *((forward, copy) for copy in range(copies))]
    order += [
        (_Span(forward.stop, backward.start), copies - 1),
        *((backward, copy) for copy in reversed(range(copies))),
    ]
    operations = []
    for span, copy in [*order, (_Span(backward.stop, len(units)), 0)]:
        names = {unit: named(unit, copy) for unit in units[span.start : span.stop]}
        operations += [
            dataclasses.replace(each, unit=names[each.unit]) for each in trace.operations[span.start : span.stop]
        ]
    outputs = {
        str(named(unit, copy)): size
        for unit, size in trace.outputs.items()
        for copy in range(copies if unit == middle else 1)
    }
    return Trace(lives, operations, trace.turn + (copies - 1) * forward.length, outputs)
