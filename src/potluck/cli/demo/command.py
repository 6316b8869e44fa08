from typing import Annotated

import typer

from potluck.cli import common


def demo(
    pool: Annotated[bool, typer.Option("--pool", help="Train as two machines, through a relay on loopback.")] = False,
    cpu: common.Cpu = False,
) -> None:
    """Train a small transformer on 2 virtual devices. It downloads nothing."""
    from potluck.cli.demo.start import on_virtual_devices, through_a_relay

    common.run(lambda: through_a_relay(cpu) if pool else on_virtual_devices(cpu))
