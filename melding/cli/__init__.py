"""The ``melding`` command. Only the standard library loads before a command is chosen."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from melding.errors import SpecificationError, UnreliableResult

REFUSED, MISTAKE, FAILED, INTERRUPTED = 1, 2, 3, 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "inspect":
            from melding.cli.inspection import inspect

            inspect(options.files, options.all)
        else:
            from melding.cli.specification import read_specification

            specification = read_specification(options.specification)
            from melding.cli.run import run

            run(specification, options.output, options.check, options.keep_refused, options.quiet)
    except KeyboardInterrupt:
        return _stop("interrupted", INTERRUPTED)
    except BrokenPipeError:
        return FAILED
    except Exception as error:
        if options.traceback:
            raise
        if isinstance(error, UnreliableResult):
            return _stop(f"refused: {error}", REFUSED)
        if isinstance(error, SpecificationError):
            return _stop(str(error), MISTAKE)
        return _stop(f"{type(error).__name__}: {error}\nAdd --traceback to see where.", FAILED)
    return 0


def _stop(message: str, status: int) -> int:
    print(f"melding: {message}", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="melding",
        description="Join Bayesian fits through the quantities they share.",
        epilog="Exit status: 0 done, 1 result refused, 2 mistake in the input, 3 other failure.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="show what is in the files of a fit")
    inspect.add_argument("files", nargs="+", metavar="FILE", help="a file, folder or pattern")
    inspect.add_argument("--all", action="store_true", help="list every element of every array")
    run = commands.add_parser(
        "run",
        help="meld what a TOML file describes",
        description="Meld what a TOML file describes, and write netCDF, CSV and an HTML report.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    run.add_argument("specification", type=Path, metavar="meld.toml")
    run.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="a new folder for results")
    run.add_argument("--check", action="store_true", help="check the input, show the plan and stop")
    run.add_argument(
        "--keep-refused", action="store_true", help="write the report even if a fit is refused"
    )
    run.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    for command in (inspect, run):
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"melding {version('markov-melding')}")
        parser.exit()


_EXAMPLE = """\
a small meld.toml:

  seed = 1

  [submodels.trial]
  draws = "trial/*.csv"
  shared = ["effect"]
  prior = "normal(0, 2)"

  [submodels.cohort]
  draws = "cohort/CODAindex.txt"
  shared = { effect = "beta" }
  prior = "normal(0, 1)"
"""
