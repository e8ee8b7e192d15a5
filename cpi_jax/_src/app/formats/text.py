"""A delimited text file as rows of cells, and the search for its delimiter and header."""

import bz2
import contextlib
import functools
import gzip
import io
import json
import lzma
import re
import unicodedata
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from cpi_jax._src.app.formats.archives import check_bytes
from cpi_jax._src.base.errors import InputError

T = TypeVar("T")

DELIMITERS = ",", ";", "\t", "|", " "
TITLE_ROWS, BLOCK_CELLS = 100, 2**16  # A block's strings stay in the cache.
PACKINGS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh9": bz2.open}
ENDING = '\u200b"'  # A last line. It closes a quote that was left open, which pandas would refuse.
TELLING = re.compile("termin(al|at)|discount|gamma|horizon|^start|^init|reward|cost|penalt")
ASIDE = re.compile("note|comment|(id|index|unnamed0|states|actions|policy)$")


class Rows(NamedTuple):
    """Cleaned cells and their lines, without blank rows, trailing blank cells and comments."""

    delimiter: str
    lines: list[int]
    cells: list[list[str]]

    def from_row(self, place: int) -> Self:
        return self._replace(lines=self.lines[place:], cells=self.cells[place:])

    def first(self, wanted: Callable[[list[str]], Any]) -> int | None:
        """The place of the first such row, if only a title comes before it."""
        return next((n for n, row in enumerate(self.cells[:TITLE_ROWS]) if wanted(row)), None)

    def header(self, place: int) -> list[str]:
        """That row, and a blank for the row names of R's `write.table`, which have no heading."""
        below = self.cells[place : place + TITLE_ROWS]
        width = max((len(row) for row in below if not row[0].startswith("#")), default=0)
        unnamed = self.delimiter == " " and width == len(self.cells[place]) + 1
        return [""] * unnamed + self.cells[place]


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        with _reading():
            text = _decoded(path, _unpacked(path), encoding).replace("\0", "\ufffd")
            self._content, self._quoted = f"{text}\n{ENDING}\n".encode(), '"' in text

    def readings(self, interpret: Callable[[Rows], T], most: int | None = None) -> Iterator[T]:
        """What `interpret` makes of the first `most` rows, under each delimiter that suits it."""
        failures: list[tuple[float, InputError]] = []
        for delimiter in DELIMITERS:
            fit = 0.0
            try:
                rows = self._rows(delimiter, most)
                # The likeliest delimiter is the rarest kind that splits most rows.
                fit = np.mean([len(row) > 1 for row in rows.cells]) * (1 + (delimiter in ";\t|"))
                yield interpret(rows)
            except InputError as error:
                failures.append((fit, error))
        if len(failures) == len(DELIMITERS):
            raise max(failures, key=lambda failure: failure[0])[1]

    def blocks(self, delimiter: str, most: int | None = None) -> Iterator[tuple[Any, Any]]:
        """The lines on which rows begin, and `[rows, columns]` cells, padded with blanks."""
        import pandas  # Slow to import.

        width, line = _width(self._content[: most and 2**24], delimiter), 1
        with _reading():
            for frame in pandas.read_csv(
                io.BytesIO(self._content),
                sep=r"\s+" if delimiter == " " else delimiter,
                names=range(width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                nrows=most,
                chunksize=BLOCK_CELLS // width + 1,
            ):
                cells = frame.to_numpy()
                lines = _lines(cells, line, delimiter, self._quoted)
                line, kept = lines[-1], cells[:, 0] != ENDING
                yield (lines[:-1], cells) if kept.all() else (lines[:-1][kept], cells[kept])

    def _rows(self, delimiter: str, most: int | None) -> Rows:
        rows = Rows(delimiter, [], [])
        for lines, block in self.blocks(delimiter, most):
            for line, row in zip(lines.tolist(), block, strict=True):
                cells = trimmed(row)
                if cells and not (len(cells) == 1 and cells[0].startswith("# ")):
                    rows.lines.append(line)
                    rows.cells.append(cells)
        if not rows.cells:
            raise InputError("The file is empty.")
        return rows


def trimmed(row: Any) -> list[str]:
    cells = list(map(cleaned, row))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def cleaned(cell: str) -> str:
    """Without padding or invisible characters, and with accents in one form."""
    if not cell.isascii():
        cell = re.sub("[\ufeff\u200b\u200e\u200f]", "", cell).replace("\xa0", " ")
        cell = unicodedata.normalize("NFC", cell)
    return cell.strip(" \t\r\n\x1a\u202f\u3000")


def column_key(cell: str) -> str:
    """A column's name without its case, spacing, punctuation and unit."""
    spelt = re.sub(r"^[-−]", "minus", re.sub(r"(?<=^s)['′’]$", "prime", cell.casefold()))
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", spelt)


def check_unused(name: str, is_flag: bool) -> None:
    """Refuse a column or an array without which the model might be another."""
    key = column_key(name)
    if (is_flag or TELLING.search(key)) and not ASIDE.match(key):
        raise InputError(
            f"{name!r} would not be used, but seems to be part of the model. If it says that a "
            "transition ends the episode, name it terminated. If not, give it a name from "
            f"docs/tables.md, or have it ignored by naming it note_{key}."
        )


def warn_of_unused(columns: list[str]) -> None:
    if named := [column for column in columns if any(map(str.isalnum, column))]:
        warnings.warn(f"These columns are not used: {', '.join(named)[:200]}.", stacklevel=2)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name in front of any complaint."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _width(content: bytes, delimiter: str) -> int:
    """Cells enough for any line."""
    kept = (delimiter + "\t" * (delimiter == " ") + "\n").encode()
    marks = content.translate(None, bytes(set(range(256)) - set(kept)))
    return 1 + max(map(len, marks.split(b"\n")))


def _lines(cells: np.ndarray, first: int, delimiter: str, quoted: bool) -> np.ndarray:
    """The line on which each row begins, and then the next. A quoted cell may span lines."""
    spans = np.ones(len(cells), int)
    for place in range(len(cells) * (quoted and "\n" in "".join(cells.ravel("K")))):
        more = "".join(cells[place]).split("\n")[1:]
        spans[place], least = 1 + len(more), max(len(trimmed(cells[place])) - 2, 1)
        if delimiter != " " and any(text.count(delimiter) >= least for text in more):
            line = first + spans[:place].sum()
            raise InputError(f"Line {line}: a quote is left open, and swallows the next rows.")
    return first + np.append(0, np.cumsum(spans))


def _unpacked(path: Path) -> bytearray:
    content = bytearray()
    with path.open("rb") as file:
        start = file.peek(8)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY")):
            raise InputError("This is a workbook, archive or NumPy file. Save the table as CSV.")
        source = next((PACKINGS[m](file) for m in PACKINGS if start.startswith(m)), file)
        for block in iter(functools.partial(source.read, 2**20), b""):
            content += block
            check_bytes(len(content))
    return content


def _decoded(path: Path, content: bytearray, encoding: str | None) -> str:
    """Files in Unicode's encodings and in Windows-1252 have always opened without an option."""
    start = content[:256]
    found = json.detect_encoding(start)
    if found == "utf-8" and start.count(0) > len(start) / 4:
        found = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    try:
        return io.TextIOWrapper(io.BytesIO(content), str(encoding or found)).read()
    except UnicodeDecodeError:
        if encoding or not found.startswith("utf-8"):
            raise
    warnings.warn(
        f"{path} is not UTF-8, so it is read as Windows-1252. If names look wrong, give its "
        "encoding, as in FILE.csv,encoding=cp1251.",
        stacklevel=1,
    )
    return _decoded(path, content, "cp1252")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"It is not text in the expected encoding ({error}). Save it as UTF-8."
        ) from None
    except (OSError, EOFError, LookupError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read it: {getattr(error, 'strerror', None) or error}") from None
