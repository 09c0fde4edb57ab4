"""The program: its commands, and how errors and signals become messages and exit statuses."""

import json
import logging
import os
import select
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, NoReturn

from tensorkiln import __version__
from tensorkiln.core.checks import CheckError
from tensorkiln.core.errors import KilnError, explained_missing_packages, explained_os_errors
from tensorkiln.core.progress import forwarding_log
from tensorkiln.core.quiet import quieten_libraries
from tensorkiln.core.ranks import exit_with_launcher, rank

if TYPE_CHECKING:
    from cyclopts import App

# A command's module is imported only when it runs. It may return an exit status.
COMMANDS = {
    "init": "Make a project folder.",
    "ui": "Serve the project in Dagster, with its sensors running.",
    "backfill": "Bring the project's pipelines up to date.",
    "status": "Say what is fresh, missing or stale, and why.",
    "prepare": "Make a training set for a diffusers pipeline from captioned pictures.",
    "export": "Write a training set as another trainer's cache.",
    "embed": "Cache a text encoder's hidden states for prompts.",
    "embed-media": "Cache a vision encoder's embeddings for images and videos.",
    "embed-latents": "Cache a VAE's latents for images and videos, in buckets.",
    "probe": "Normalise hidden-state snapshots into a probe dataset.",
    "convert": "Turn a training checkpoint into a checked Hugging Face folder.",
    "parity": "Check that decoding with a KV cache equals the full forward pass.",
    "cache": "Look after a cache or a training set.",
}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds the same way as Ctrl-C."""


def _print_log_line(level: int, text: str) -> None:
    print(f"warning: {text}" if level == logging.WARNING else text, file=sys.stderr, flush=True)


def _app(*, overview: bool = False) -> "App":
    """`overview` is for a line that names no command."""
    # Imported here, so that an install for the readers alone can still say what it lacks.
    from cyclopts import App, Parameter

    from tensorkiln.cli.shared.help import RequiredFirst

    app = App(
        name="tensorkiln",
        help="Fresh, complete and checked tensors for training runs.",
        version=__version__,
        # A command would inherit --version, which then swallows the rest of the line.
        version_flags=["--version"] if overview else [],
        default_parameter=Parameter(consume_multiple=True, negative=()),
        help_formatter=RequiredFirst(),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for name, summary in COMMANDS.items():
        module = name.replace("-", "_")
        # A summary spares the import, but it replaces the docstring in the command's own help.
        shown = summary if overview else None
        app.command(f"tensorkiln.cli.{module}:{module}", name=name, help=shown)
    return app


def _dispatch(arguments: Sequence[str]) -> int:
    from cyclopts import CycloptsError

    from tensorkiln.cli.shared.usage import usage_error

    app = _app(overview=COMMANDS.keys().isdisjoint(arguments))
    try:
        status = app(list(arguments), exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise usage_error(app, arguments, error) from error
    return status if isinstance(status, int) else 0


def main(arguments: Sequence[str]) -> int:
    try:
        with forwarding_log(_print_log_line), explained_os_errors(), explained_missing_packages():
            return _dispatch(arguments)
    except KilnError as error:
        if isinstance(error.__cause__, BrokenPipeError) and _reader_left():
            return 128 + signal.SIGPIPE
        report: dict[str, object] = {"error": str(error)}
        if isinstance(error, CheckError):
            report["checks"] = [asdict(check) for check in error.checks]
        status = error.exit_status
    except KeyboardInterrupt as interrupt:
        report = {"error": "Stopped. Finished work is kept: run the same command to resume."}
        status = 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    print(f"error: {report['error']}", file=sys.stderr)
    if "--json" in arguments and rank() == 0:
        print(json.dumps(report))
    return status


def _reader_left() -> bool:
    """As in `cache ls | head`. What is still buffered is then dropped."""
    poller = select.poll()
    poller.register(1, select.POLLERR)
    if left := bool(poller.poll(0)):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return left


def run() -> NoReturn:
    def terminate(*_: object) -> NoReturn:
        raise _Terminated

    signal.signal(signal.SIGTERM, terminate)
    exit_with_launcher()
    quieten_libraries()
    sys.exit(main(sys.argv[1:]))
