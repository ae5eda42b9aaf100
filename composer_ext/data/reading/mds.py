"""Read MDS shards, as llm-foundry and LLM-Shearing write them, without Streaming's machine-wide shared memory."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from composer_ext.data.reading.records import Record
from composer_ext.errors import DataError, first_line

INDEX = "index.json"


def is_mds(folder: Path) -> bool:
    return (folder / INDEX).is_file() and (any(folder.glob("*.mds*")) or b'"shards"' in _start(folder / INDEX))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _shards(folder: Path) -> list[dict[str, Any]]:
    try:
        return list(json.loads((folder / INDEX).read_bytes())["shards"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder / INDEX}: this is not an MDS index: {first_line(error)}") from None


def names_its_domains(folder: Path) -> bool:
    """Whether each sample says which domain it is from, in LLM-Shearing's `set` column."""
    return any("set" in shard.get("column_names", ()) for shard in _shards(folder))


def files_of(folder: Path) -> list[Path]:
    """Return the index and the shards' files, raw or compressed, that are there."""
    parts = [shard.get(kind) for shard in _shards(folder) for kind in ("raw_data", "zip_data")]
    paths = [folder / INDEX, *(folder / part["basename"] for part in parts if part)]
    return [path for path in paths if path.is_file()]


def read(folder: Path, domain: str | None = None) -> Iterator[Record]:
    """Yield the samples, or only those whose `set` is `domain`. Token ids come as arrays, under `tokens`."""
    for shard in _shards(folder):
        where = folder / (shard.get("zip_data") or shard["raw_data"])["basename"]
        try:
            for number, sample in enumerate(_samples(folder, shard), 1):
                if domain is not None and sample["set"] != domain:
                    continue
                if isinstance(sample.get("tokens"), bytes):  # Nothing records the type, so go by who wrote it.
                    is_from_llm_shearing = "set" in sample
                    sample["tokens"] = np.frombuffer(sample["tokens"], np.uint16 if is_from_llm_shearing else np.int64)
                yield Record(f"{where}, sample {number}", sample)
        except Exception as error:  # Each codec has errors of its own.
            raise DataError(f"{where}: this shard cannot be read: {first_line(error)}") from error


def _samples(folder: Path, shard: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from streaming.base.compression import decompress
    from streaming.base.format import reader_from_json

    name = shard["raw_data"]["basename"]
    with tempfile.TemporaryDirectory() as scratch:
        if shard.get("zip_data") and not (folder / name).exists():
            compressed = folder / shard["zip_data"]["basename"]
            folder = Path(scratch)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(decompress(shard["compression"], compressed.read_bytes()))
        if (folder / name).stat().st_size != shard["raw_data"]["bytes"]:
            raise ValueError("its size is not the one in the index")
        reader = reader_from_json(str(folder), None, shard)
        reader.validate(allow_unsafe_types=False)
        yield from (reader.get_item(index) for index in range(shard["samples"]))
