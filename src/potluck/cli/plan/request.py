"""What `potluck plan` was asked, checked before torch is imported."""

from dataclasses import dataclass

from potluck.cli.plan.cards import Hardware
from potluck.config.settings import Settings, one_of, whole_number
from potluck.parallel.footprint.optimizers import COSTS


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

    def __post_init__(self) -> None:
        one_of(("causal-lm", "classification"))("--task", self.task or "causal-lm")
        one_of(tuple(COSTS))("--optimizer", self.optimizer)
        one_of(("fp32", "bf16"))("--dtype", self.dtype)
        numbers = {"--batch": self.batch, "--length": self.length, "--lora": self.lora, "--steps": self.steps}
        for flag, number in numbers.items():
            if number is not None:
                whole_number(flag, number)
