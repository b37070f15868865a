"""Progress of long work, on standard error."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator

log = logging.getLogger(__name__)

_SECONDS_A_LINE = 15


def track[T](items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items` under a bar or, where standard error is a log, with a line now and then."""
    if not sys.stderr.isatty():
        due = time.monotonic() + _SECONDS_A_LINE
        for done, item in enumerate(items):
            if time.monotonic() > due:
                log.info("%s: %d of %d.", title, done, total)
                due = time.monotonic() + _SECONDS_A_LINE
            yield item
        return
    from rich.console import Console  # only now, as it would slow every start
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as progress:
        yield from progress.track(items, total, description=title)
