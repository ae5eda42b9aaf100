"""Read a Parquet file's rows in flat memory. A few kilobytes of one can hold gigabytes."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from composer_ext.errors import DataError, first_line

_LARGE_BYTES = 1 << 28
_MOST_COMPRESSION = 200  # Text packs 3 to 10 times.


def rows(path: Path, fields: Collection[str], most_characters: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its number. Only the columns named in `fields` are read, and the others hold None."""
    try:
        # Opened here, since Arrow takes no path that is not UTF-8.
        with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20) as file:
            names = file.schema_arrow.names
            wanted = [name for name in names if name.strip().lower() in fields]
            _refuse_huge_pages(path, file.metadata, wanted)
            # A row at a time: one large value can be stored once and repeated in every row.
            for number, batch in enumerate(file.iter_batches(1, columns=wanted, use_threads=False), 1):
                if batch.nbytes > 4 * most_characters:
                    raise DataError(
                        f"{path}, row {number}: this record is over {most_characters:,} characters. Split it."
                    )
                [row] = batch.to_pylist()
                yield number, {**dict.fromkeys(names), **row}
    except (OSError, pyarrow.ArrowException) as error:
        raise DataError(f"{path}: this is not a whole Parquet file: {first_line(error)}") from error


def _refuse_huge_pages(path: Path, metadata: Any, wanted: list[str]) -> None:
    """A page is unpacked whole, and only the size of all of a column's pages is known beforehand."""
    for group in (metadata.row_group(number) for number in range(metadata.num_row_groups)):
        for column in (group.column(number) for number in range(group.num_columns)):
            size, name = column.total_uncompressed_size, column.path_in_schema
            is_read = any(name == field or name.startswith(f"{field}.") for field in wanted)
            if is_read and size > max(_LARGE_BYTES, _MOST_COMPRESSION * column.total_compressed_size):
                raise DataError(
                    f"{path}: column {name} unpacks from {column.total_compressed_size:,} bytes to {size:,}.\n"
                    "If that is meant, write the file with a smaller row_group_size."
                )
