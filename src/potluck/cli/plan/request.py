"""What `potluck plan` was asked, checked before torch is imported."""

from dataclasses import dataclass

from potluck.cli.plan.cards import Hardware
from potluck.config.settings import Settings, one_of, whole_number
from potluck.parallel.footprint.optimizers import COSTS
from potluck.utils.errors import SettingError


@dataclass(frozen=True)
class Request:
    model: str
    task: str | None
    batch: int
    length: int | None
    optimizer: str
    lora: int | None
    dtype: str
    #: None stands for this machine.
    hardware: list[Hardware] | None
    #: Bytes a second, and the round trip in seconds.
    link: tuple[float, float] | None
    prices: dict[str, float]
    settings: Settings
    #: The length of the job, for a pool's forecast.
    steps: int | None = None
    #: Adapters on all linear layers.
    lora_all: bool = False
    #: The script is TRL's, which has a fused loss of its own.
    trl: bool = False

    def __post_init__(self) -> None:
        one_of(("causal-lm", "classification"))("--task", self.task or "causal-lm")
        one_of(tuple(COSTS))("--optimizer", self.optimizer)
        one_of(("fp32", "bf16", "nf4"))("--dtype", self.dtype)
        if self.lora is None and (self.dtype == "nf4" or self.lora_all):
            flag = "--lora-all" if self.lora_all else "--dtype nf4"
            raise SettingError(f"{flag} is for a model whose adapters train. Add their rank, as in --lora 16.")
        numbers = {"--batch": self.batch, "--length": self.length, "--lora": self.lora, "--steps": self.steps}
        for flag, number in numbers.items():
            if number is not None:
                whole_number(flag, number)
