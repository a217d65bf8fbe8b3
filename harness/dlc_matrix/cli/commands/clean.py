"""`dlc-matrix clean` removes the images, containers and caches that no run is using."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli.output import print_warning
from dlc_matrix.engines.errors import EngineError
from dlc_matrix.errors import ExitCode, HostError
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.clean import find_removable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only list what would be removed")
    parser.add_argument(
        "--leftovers", action="store_true", help="remove only what killed runs left; keep the images and caches"
    )


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    verb = "would remove" if arguments.dry_run else "removed"
    count = 0
    for item in find_removable(leftovers_only=arguments.leftovers, warn=print_warning):
        cancellation.check()
        try:
            if not arguments.dry_run:
                item.remove()
        except EngineError as error:
            print_warning(f"kept {item.kind} {item.name}: {error.detail or error}")
        except (HostError, OSError) as error:
            print_warning(f"kept {item.kind} {item.name}: {error}")
        else:
            print(verb, item.kind, item.name)
            count += 1
    print(verb, pluralize(count, "item"))
    return ExitCode.OK
