"""Read one file as a stream of records, each knowing its line."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from composer_ext.errors import DataError, first_line

FORMATS = "Use .txt, .md, .jsonl, .json, .csv, .tsv (each also as .gz, .bz2, .xz or .zst) or .parquet."
TEXT_FIELDS = ("text", "content")
MAX_RECORD = 1 << 24  # Characters. Bounds the memory that one record can take.
_TOO_LONG = f"this record is longer than {MAX_RECORD:,} characters. Split it."
_PASSAGE = 4096  # Characters.
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_MOST_TITLE_ROWS = 20
_COLUMNS = (  # One of these is in every layout.
    "text|content|messages|conversations?|segments|prompt|instruction|question|query|article|input|real|chosen|context"
)
_HEADER = re.compile(rf'(^|[,;\t|]) *"? *({_COLUMNS}) *"? *([,;\t|]|$)', re.IGNORECASE)
_SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    where: str
    value: Any

    @property
    def is_tokenized(self) -> bool:
        """Whether it has an array of ids under `tokens`, as MDS files may."""
        return isinstance(self.value, dict) and hasattr(self.value.get("tokens"), "dtype")

    def text(self) -> str:
        """Return the document that this record holds."""
        value = self.value
        if isinstance(value, dict):
            fields = {str(key).strip().lower(): key for key in value}
            key = fields.get("text", fields.get("content"))
            if key is None:
                raise DataError(f'{self.where}: no "text" field. Found: {", ".join(map(str, value)) or "nothing"}.')
            value = "" if value[key] is None else value[key]
        if not isinstance(value, str):
            raise DataError(f'{self.where}: expected a string in a "text" field, found {value!r:.60}.')
        return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair; tokenizers refuse it.


def format_of(path: Path) -> str | None:
    """Return the suffix that decides how `path` is parsed, or None if it is not a data file."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return suffix
    if suffix in _DECOMPRESSORS:
        suffix = Path(path.stem).suffix.lower()
    return suffix if suffix in _PARSERS else None


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def read(path: Path, fields: Collection[str] = TEXT_FIELDS) -> Iterator[Record]:
    """`fields` are those that the caller may use, in lower case. A format with columns reads no others."""
    suffix = format_of(path)
    assert suffix is not None
    return _parquet(path, fields) if suffix == ".parquet" else _PARSERS[suffix](path)


def passages(name: str, lines: Iterable[str]) -> Iterator[Record]:
    """Divide running text into documents of a page or so, at blank lines where it has them."""
    passage: list[str] = []
    size = 0
    start_line = 1
    for number, line in enumerate(lines, 1):
        passage.append(line)
        size += len(line)
        is_blank = not line.strip()
        if (is_blank and size >= _PASSAGE) or size >= 4 * _PASSAGE:
            yield Record(f"{name}, line {start_line}", "".join(passage).strip("\n"))
            passage, size = [], 0
            start_line = number + 1
    yield Record(f"{name}, line {start_line}", "".join(passage).strip("\n"))


def _open_zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(path.open("rb"), compression="zstd")


def _text(path: Path, take: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
    """Yield what `take` reads until the file ends, decompressed and decoded, with every line end as \\n."""
    line = 1
    try:
        opener = _DECOMPRESSORS.get(path.suffix.lower(), open)
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        # Bad bytes are kept as surrogates, so that the error can name their line and not the buffer's.
        with io.TextIOWrapper(opener(path, "rb"), encoding, errors="surrogateescape") as file:
            while part := take(file):
                if bad := _UNDECODED.search(part):
                    line += part.count("\n", 0, bad.start())
                    if bad.group() == "\0":
                        problem = "it has a NUL character, so it is no text"
                    else:
                        problem = "this is not UTF-8 text"
                    raise DataError(f"{path}, line {line}: {problem}. Save the file as UTF-8.")
                yield part
                line += part.count("\n")
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path}, line {line}: the file cannot be read: {first_line(error)}") from error


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_text(path, lambda file: file.readline(MAX_RECORD + 1)), 1):
        if len(line) > MAX_RECORD:
            raise DataError(f"{path}, line {number}: {_TOO_LONG}")
        yield line


class _JsonScanner:
    """Steps through JSON values while holding little more than one of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.blocks = _text(path, lambda file: file.read(1 << 20))
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.decoder = json.JSONDecoder()

    def refill(self) -> bool:
        block = next(self.blocks, "")
        if block:
            self.buffer = self.buffer[self.position :] + block
            self.position = 0
        return bool(block)

    def advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip white space and return the next character, or nothing at the end."""
        while True:
            space = _SPACE.match(self.buffer, self.position)
            assert space is not None
            self.advance(space.end())
            if self.position < len(self.buffer) or not self.refill():
                return self.buffer[self.position : self.position + 1]

    def accept(self, character: str) -> bool:
        """Consume `character` if it comes next, and say whether it did."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def skip_comment(self) -> None:
        """Pass over a comment, or the fence around text that was copied from Markdown."""
        end = self.buffer.find("\n", self.position)
        while end < 0 and len(self.buffer) < MAX_RECORD and self.refill():
            end = self.buffer.find("\n", self.position)
        if not self.buffer.startswith(("#", "//", "```"), self.position):
            raise DataError(f"{self.path}, line {self.line}: this record is not valid JSON.")
        self.advance(len(self.buffer) if end < 0 else end)

    def value(self) -> Record:
        self.peek()
        where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more input cannot mend an error that has a line end after it.
                may_be_cut_short = self.buffer.find("\n", error.pos) < 0
                if may_be_cut_short and len(self.buffer) - self.position > MAX_RECORD:
                    raise DataError(f"{where}: {_TOO_LONG}") from None
                if not (may_be_cut_short and self.refill()):
                    raise DataError(f"{where}: this record is not valid JSON: {error.msg}.") from None
            except (RecursionError, ValueError):
                raise DataError(f"{where}: this record is nested too deeply or holds a huge number.") from None
            else:
                self.advance(end)
                return Record(where, value)


def _json(path: Path) -> Iterator[Record]:
    """Read an array of records, or records one after another: people give both either suffix."""
    scanner = _JsonScanner(path)
    while scanner.peek():
        if scanner.accept("\ufeff"):  # Files joined with `cat` keep their byte-order marks.
            continue
        if scanner.peek() in "#/`":
            scanner.skip_comment()
            continue
        if not scanner.accept("["):
            yield scanner.value()
            continue
        while not scanner.accept("]"):
            yield scanner.value()
            if not scanner.accept(",") and scanner.peek() != "]":
                raise DataError(f"{path}, line {scanner.line}: expected a comma or the end of the array.")


def _csv(path: Path, is_tsv: bool = False) -> Iterator[Record]:
    lines = _lines(path)
    top = list(itertools.islice(lines, _MOST_TITLE_ROWS))
    if not "".join(top).strip():
        return
    # Spreadsheets put titles and notes above the row that names the columns.
    skipped = next((number for number, line in enumerate(top) if _HEADER.search(line)), 0)
    header = top[skipped]
    separator = max("\t,;|" if is_tsv else ",;\t|", key=header.count)
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    spaced = separator in header and header.count(f"{separator} ") == header.count(separator)  # As in "id, text".
    is_plain = is_tsv and separator == "\t" and not _is_quoted_tsv(path, skipped)
    rows = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=separator,
        strict=True,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
    )
    where = f"{path}, line {skipped + 1}"
    try:
        names = next(rows)
        while True:
            where = f"{path}, line {skipped + rows.line_num + 1}"
            row = next(rows, None)
            if row is None:
                return
            is_blank = not any(cell.strip() for cell in row)
            if is_blank or row == names or row == ["```"]:  # Joined files repeat the header; Markdown adds fences.
                continue
            if any(row[len(names) :]):
                raise DataError(
                    f"{where}: {len(row)} cells under a header of {len(names)}. "
                    f"A row must name a text column, and text with {separator!r} in it must be quoted."
                )
            yield Record(where, dict(itertools.zip_longest(names, row[: len(names)])))
    except csv.Error as error:
        raise DataError(f"{where}: this row is not valid CSV: {error}.") from None


def _is_quoted_tsv(path: Path, skipped: int) -> bool:
    """Whether a spreadsheet or a CSV library wrote it. In a plain TSV file, a quotation mark is text like any other."""
    lines = itertools.islice(_lines(path), skipped, None)
    header = next(lines)
    if header.startswith('"'):
        return True
    in_row: list[str] = []  # The lines of the row that is being read.

    def noted(line: str) -> str:
        in_row.append(line)
        return line

    tabs, needed_quotes = header.count("\t"), False
    try:
        for row in csv.reader(map(noted, lines), delimiter="\t", strict=True):
            if len(in_row) > 1:  # Unless each of its lines would do as a row.
                needed_quotes |= tabs == 0 or any(line.count("\t") != tabs for line in in_row)
            else:
                needed_quotes |= any("\t" in cell or ('"' in cell and _quoted(cell) in in_row[0]) for cell in row)
            in_row.clear()
    except csv.Error:
        return False
    return needed_quotes


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _parquet(path: Path, fields: Collection[str]) -> Iterator[Record]:
    from composer_ext.data.reading import parquet  # Arrow takes a while to import.

    for number, row in parquet.rows(path, fields, MAX_RECORD):
        yield Record(f"{path}, row {number}", {name: without_nulls(value) for name, value in row.items()})


_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_PARSERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".txt": lambda path: passages(str(path), _lines(path)),
    ".md": lambda path: passages(str(path), _lines(path)),
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": lambda path: _csv(path, is_tsv=True),
}
