"""The `potluck` command. Each subcommand has a file or a package, and imports torch only once it needs it."""

import io
import sys
from typing import Annotated

import typer

from potluck.cli import config, host, join, launch, relay
from potluck.cli.check.command import check
from potluck.cli.demo.command import demo
from potluck.cli.doctor.command import doctor
from potluck.cli.plan.command import plan
from potluck.launcher.failures import RunStoppedError
from potluck.utils.errors import PotluckError
from potluck.utils.log import say
from potluck.utils.version import VERSION

# Whatever follows the script belongs to the script.
_RUNS_A_SCRIPT = {"allow_interspersed_args": False}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings=_RUNS_A_SCRIPT)(launch.launch)
app.command(context_settings=_RUNS_A_SCRIPT)(host.host)
app.command(context_settings=_RUNS_A_SCRIPT)(join.join)
app.command(context_settings=_RUNS_A_SCRIPT)(check)
app.command()(plan)
app.command()(doctor)
app.command()(config.config)
app.command()(relay.relay)
app.command()(demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"potluck {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train one ordinary PyTorch loop on whatever hardware you have."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As for standard error. On Windows, a pipe or a file gets the system's code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:]
    if words[:1] == ["join"]:
        words[1:] = join.options_first(words[1:])
    try:
        app(words, prog_name="potluck")
    except PotluckError as error:
        say(str(error) if isinstance(error, RunStoppedError) else f"error: {error}")
        sys.exit(getattr(error, "status", 1))
