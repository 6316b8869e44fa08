import json
from typing import Annotated

import typer

from potluck.cli import common
from potluck.cli.plan.cards import parse_hardware, parse_prices
from potluck.cli.plan.request import Request
from potluck.cli.plan.text import as_text
from potluck.config import settings


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name, a folder, or file.py:function.")],
    task: Annotated[str | None, typer.Option(metavar="T", help="causal-lm or classification.")] = None,
    batch: Annotated[int, typer.Option(metavar="N", help="Samples a step, over all devices.")] = 8,
    length: Annotated[int | None, typer.Option(metavar="N", help="Tokens (512), or an image's side (224).")] = None,
    precision: common.Precision = None,
    optimizer: Annotated[str, typer.Option(metavar="O", help="Also sgd, adamw-fused, adafactor and more.")] = "adamw",
    lora: Annotated[int | None, typer.Option(metavar="R", help="Train only LoRA adapters of this rank.")] = None,
    lora_all: Annotated[bool, typer.Option("--lora-all", help="Put adapters on all linear layers.")] = False,
    dtype: Annotated[str, typer.Option(metavar="D", help="How the weights are stored: fp32, bf16 or nf4.")] = "fp32",
    trl: Annotated[bool, typer.Option("--trl", help="Plan for TRL's own recomputation and fused loss.")] = False,
    hardware: Annotated[
        list[str] | None,
        typer.Option(metavar="SPEC", help="Such as cpu, a100-80, 4xt4 or gtx1650+t4. Default: this machine."),
    ] = None,
    link: Annotated[
        str | None, typer.Option(metavar="50mbit,80ms", help="The devices are a pool on this link.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="The job's length, for the forecast of --link.")
    ] = None,
    price: Annotated[list[str] | None, typer.Option(metavar="t4=0.35", help="A card's price for an hour.")] = None,
    strategy: Annotated[str | None, typer.Option(metavar="S", help="Default: the simplest that fits.")] = None,
    replicas: common.Replicas = None,
    micro_batches: common.MicroBatches = None,
    activation_checkpointing: common.ActivationCheckpointing = None,
    offload_optimizer: common.OffloadOptimizer = None,
    fused_loss: common.FusedLoss = None,
    stream_frozen: common.StreamFrozen = None,
    pipeline: common.Pipeline = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find out whether a model fits some hardware, and how, before buying it."""
    flags = {"precision": precision, "strategy": strategy, "replicas": replicas, "link": link, "fused_loss": fused_loss}
    flags |= {"micro_batches": micro_batches, "activation_checkpointing": activation_checkpointing}
    flags |= {"stream_frozen": stream_frozen, "pipeline": pipeline}
    flags |= {"fused_loss": True, "activation_checkpointing": activation_checkpointing is not False} if trl else {}
    given = settings.checked({**flags, "offload_optimizer": offload_optimizer}, settings.as_flag)
    options, prices, joined_by = (
        [*map(parse_hardware, hardware or [])],
        parse_prices(price or []),
        given.pop("link", None),
    )
    asked = settings.Settings(**given)
    request = Request(
        model,
        task,
        batch,
        length,
        optimizer.lower(),
        lora,
        dtype.lower(),
        options or None,
        joined_by,
        prices,
        asked,
        steps,
        lora_all,
        trl,
    )

    from potluck.cli.plan.planner import make_plan

    result = make_plan(request)
    print(json.dumps(result, indent=1) if as_json else as_text(result))
