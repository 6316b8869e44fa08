"""The hardware that a plan is for: `cpu`, `a100-80`, `4xt4`, `gtx1650+t4`, `rtx3060:8GiB`. It needs no torch."""

import dataclasses
import difflib
import functools
import math
import re
import tomllib
from dataclasses import dataclass
from importlib import resources

import psutil

from potluck.config import settings
from potluck.utils.errors import SettingError

_TERM = re.compile(r"(?:(\d+)\s*[x*]\s*)?([^:]+)(?::(.*))?")
_MAKERS_WORDS = re.compile(r"nvidia|geforce|apple|gpu|tesla|sxm\d?|hbm\de?|[^a-z0-9]")
_ALIASES = {
    "v100": "v100-16",
    "a100": "a100-40",
    "h10080": "h100",
    "t416": "t4",
    "m1": "m1-8",
    "m2": "m2-8",
    "m3": "m3-8",
    "m4": "m4-16",
}
_ALIASES |= {"rtx4060ti": "rtx4060ti-8", "rtx4050": "rtx4050-laptop"}
_MOST_DEVICES = 1024


@dataclass(frozen=True)
class Card:
    key: str
    name: str
    memory: int
    #: As in cards.toml. A device of this machine has none of these, and is measured instead.
    fp32: float = 0.0
    tensor: float = 0.0
    bandwidth: float = 0.0
    capability: tuple[int, int] = (0, 0)
    nvlink: float = 0.0
    kind: str = "cuda"
    #: The torch device, if it is in this machine.
    device: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


@dataclass(frozen=True)
class Hardware:
    spec: str
    cards: list[Card]
    #: Each machine's cards, if a link joins them. The machines are its `+` parts, or else its devices.
    machines: list[range]


def one_a_machine(cards: list[Card]) -> list[range]:
    return [range(number, number + 1) for number in range(len(cards))]


@functools.cache
def catalogue() -> dict[str, Card]:
    entries = tomllib.loads(resources.files(__package__).joinpath("cards.toml").read_text(encoding="utf-8"))
    return {
        key: Card(key, memory=int(entry.pop("gib") * 2**30), capability=tuple(entry.pop("capability", (0, 0))), **entry)
        for key, entry in entries.items()
    }


def parse_hardware(spec: str) -> Hardware:
    cards, terms, ranges = list[Card](), spec.lower().split("+"), []
    for term in terms:
        found = _TERM.fullmatch(term.strip())
        if found is None or not 1 <= int(found[1] or 1) <= _MOST_DEVICES:
            raise SettingError(
                f"--hardware is {spec!r}; use a card with an optional count, such as 4xt4 or gtx1650+t4."
            )
        card = find_card(found[2])
        if found[3] is not None:
            size = settings.checked({"memory": found[3].partition(",")[0]}, lambda _: f"the memory in {spec}")["memory"]
            card = dataclasses.replace(card, memory=size)
        ranges.append(range(len(cards), len(cards) + int(found[1] or 1)))
        cards += [card] * len(ranges[-1])
    # CPU ranks share this machine's memory.
    whole, cpus = find_card("cpu"), sum(not card.is_gpu for card in cards)
    cards = [dataclasses.replace(card, memory=card.memory // cpus) if card == whole else card for card in cards]
    return Hardware(spec, cards, ranges if len(terms) > 1 else one_a_machine(cards))


def find_card(name: str) -> Card:
    cards = {**catalogue(), "cpu": Card("cpu", "CPU", psutil.virtual_memory().total, device="cpu")}
    keys = {_bare(key): key for key in cards} | _ALIASES
    keys |= {bare.removeprefix("rtx").removeprefix("gtx"): key for bare, key in keys.items()}
    if (key := keys.get(_bare(name))) is not None:
        return cards[key]
    near = dict.fromkeys(keys[bare] for bare in difflib.get_close_matches(_bare(name), keys, n=4, cutoff=0.5))
    hint = f" Nearest: {', '.join(near)}." if near else ""
    raise SettingError(
        f"{name.strip()!r} is not a known card.{hint} "
        f"Known: {', '.join(cards)}. For another, take a similar one with its memory, such as rtx3060:8GiB."
    )


def parse_prices(prices: list[str]) -> dict[str, float]:
    """An hour of each kind of card."""
    table = {}
    for entry in (part for price in prices for part in price.split(",")):
        name, _, amount = entry.partition("=")
        try:
            price = float(amount.strip().lstrip("$€£"))
        except ValueError:
            price = math.nan
        if not 0 <= price < math.inf:
            raise SettingError(f"--price is {entry!r}; use a card and its price for an hour, such as t4=0.35.")
        table[find_card(name).key] = price
    return table


def _bare(name: str) -> str:
    return _MAKERS_WORDS.sub("", name.lower().replace("mobile", "laptop")).removesuffix("gb").removesuffix("g")
