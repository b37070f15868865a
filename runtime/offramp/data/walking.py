"""List the images under folders, and skip the litter around them."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from offramp.images.reading import is_image_file

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}

logger = logging.getLogger(__name__)


def find_images(
    paths: Iterable[str | os.PathLike[str]], include: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield files as given, even missing ones, and the images under folders in sorted order."""
    skipped: set[Path] = set()
    for path in map(Path, paths):
        yield from Walker(path, include, skipped).images(path) if path.is_dir() else [path]
    report_skipped(skipped)


def report_skipped(skipped: set[Path]) -> None:
    if skipped:
        logger.info("Hidden or non-image entries skipped: %d", len(skipped))


class Walker:
    """Lists folders in sorted order, following links.

    `include` holds globs for the end of an image's path below `root`. One that starts with `!`
    leaves its matches out.
    """

    def __init__(
        self, root: Path, include: Sequence[str] = (), skipped: set[Path] | None = None
    ) -> None:
        self.root, self.skipped = root, set() if skipped is None else skipped
        include = [include] if isinstance(include, str) else include
        globs = [one_spelling(glob).lower().replace("\\", "/") for glob in include]
        self._wanted = [glob for glob in globs if not glob.startswith("!")] or ["*"]
        self._unwanted = [glob[1:] for glob in globs if glob.startswith("!")]
        self.is_choosy = bool(globs)

    def children(self, folder: Path) -> Iterator[Path]:
        """List a folder now, and yield its subfolders and images as they are asked for."""
        return filter(self._keep, _in_order(folder.iterdir()))

    def folders(self, folder: Path) -> list[Path]:
        """Its subfolders that have images somewhere below them."""
        try:
            entries = _in_order(filter(Path.is_dir, folder.iterdir()))
        except OSError:  # `images` gives such a folder to the reader, who reports the cause
            return []
        return [path for path in entries if self._keep(path) and any(self.images(path))]

    def images(self, folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
        """Yield the images under a folder. `seen` holds the real paths of the folders walked."""
        seen = set() if seen is None else seen
        if (real := folder.resolve()) in seen:
            return
        seen.add(real)
        try:
            children = self.children(folder)
        except OSError:
            yield folder  # whoever reads it reports the cause, and a long run goes on
            return
        for path in children:
            yield from self.images(path, seen) if path.is_dir() else [path]

    def includes(self, path: Path) -> bool:
        if not self.is_choosy:
            return True
        below = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        text = "/./" + one_spelling(below.as_posix()).lower()  # so that **/ may match no folder

        def matches(globs: Iterable[str]) -> bool:
            return any(fnmatchcase(text, f"*/{glob}") for glob in globs)

        return matches(self._wanted) and not matches(self._unwanted)

    def _keep(self, path: Path) -> bool:
        if path.name.startswith(".") or path.name.lower() in _LITTER:
            keep = False
        elif path.is_dir():
            keep = not _leads_up(path)
        elif not self.includes(path):
            return False
        else:  # a broken link may stand for a whole folder, so it is kept to be reported
            keep = is_image_file(path) or not path.exists()
        if not keep:
            self.skipped.add(path)
        return keep


def one_spelling(name: str) -> str:
    """Spell alike what looks alike: macOS stores accents apart, and pasted text has odd spaces."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (one_spelling(path.name), path.name))


def _leads_up(path: Path) -> bool:
    """Tell whether a link points at a folder above itself, and so at other classes or splits."""
    return path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
