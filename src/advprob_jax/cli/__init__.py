"""The `advprob` command. Each module imports the library only when run, to keep `--help` quick."""

import atexit
import gc
import logging
import sys

import typer

from advprob_jax.cli import (
    attack,
    convert,
    demo,
    evaluate,
    extract,
    fit,
    refit,
    score,
    sweep,
    train,
)
from advprob_jax.errors import InputError

app = typer.Typer(
    help="Tell whether an image is of a kind that a classifier was trained on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (demo, convert, fit, score, evaluate, extract, refit, sweep, attack, train):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours: collect garbage rarely, and not on the way out
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    logger = logging.getLogger("advprob_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="advprob")
    except InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {where}{error.strerror or error}.")
