"""An evaluation as one HTML page, with no script and nothing to fetch."""

import logging
import tempfile
from pathlib import Path

from offramp.errors import OfframpError, UsageError
from offramp.files import writing
from offramp_calibrate.evaluation import Evaluation
from offramp_calibrate.report.page import render

__all__ = ["check_report_path", "write_report"]

log = logging.getLogger(__name__)


def check_report_path(path: Path) -> None:
    """Refuse now what would otherwise fail after a long pass, or overwrite someone's page."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, so its name must end in .html: {path}")
    if path.is_file() and not _may_be_replaced(path):
        raise UsageError(
            f"{path} exists and is not an Offramp report, so it is left alone. "
            "Choose another --report."
        )
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(_cannot_write(path, error)) from error


def write_report(evaluation: Evaluation, path: Path) -> None:
    """Replace `path` in one step, so that a failure leaves an older report whole."""
    page, target = render(evaluation), path.resolve()
    check_report_path(path)  # again, as some time has passed
    try:
        with writing(target) as draft:
            draft.write_text(page, encoding="utf-8")
    except OSError as error:
        raise OfframpError(_cannot_write(path, error)) from error
    log.info("Wrote %s", path)


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or b": Offramp evaluation</title>" in start


def _cannot_write(path: Path, error: OSError) -> str:
    return f"Cannot write {path}: {error.strerror}. Choose another --report."
