"""The `rewriter` command. Each subcommand is a module here with `HELP`, `add_arguments` and `run`.

Those modules import nothing heavy until they run, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import rewriter
from rewriter.errors import RewriterError, UsageError

COMMANDS = ("scan", "rewrite", "diff", "package", "check", "rules")
EPILOG = "Exit status: 0 done or clean; 1 blockers remain, or a check failed; 2 bad usage or unreadable input."


def command_parser() -> argparse.ArgumentParser:
    description = "Rewrite models so that they compile, export and run under JAX, with the same numbers."
    parser = argparse.ArgumentParser(prog="rewriter", description=description, epilog=EPILOG)
    parser.add_argument("--version", action="version", version=f"trace-rewriter {rewriter.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"rewriter.cli.{name}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP, epilog=EPILOG)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = command_parser().parse_args(argv)
        return args.run(args)
    except SystemExit as request:
        return request.code if isinstance(request.code, int) else 2
    except RewriterError as error:
        print(f"rewriter: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("rewriter: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
