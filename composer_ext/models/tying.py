"""Whether a model's files hold an output layer of their own, whatever its config says. It needs torch only for .bin."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.weight")
_CHUNK = 1 << 22


def has_own_head(weight_files: Sequence[Path]) -> bool:
    """Many tied models store a copy of the embedding as their head, so the two are compared."""
    return _differ(tuple((path, path.stat().st_mtime_ns) for path in weight_files))


@functools.cache
def _differ(versions: tuple[tuple[Path, int], ...]) -> bool:
    paths = [path for path, _ in versions if path.suffix == ".safetensors"]
    try:
        return _differ_in_safetensors(paths) if paths else _differ_in_pickles([path for path, _ in versions])
    except Exception:  # Damaged files are named as the model loads.
        return False


def _differ_in_safetensors(paths: list[Path]) -> bool:
    places = {}
    for path in paths:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, 1 << 27)))
        for name, entry in header.items():
            if _HEAD.fullmatch(name) or _EMBEDDING.fullmatch(name):
                start, stop = entry["data_offsets"]
                places[name] = path, 8 + size + start, 8 + size + stop

    def chunks(path: Path, start: int, stop: int) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(start)
            yield from (file.read(min(_CHUNK, stop - position)) for position in range(start, stop, _CHUNK))

    heads, tables = ([place for name, place in places.items() if kind.fullmatch(name)] for kind in (_HEAD, _EMBEDDING))
    return bool(heads and tables) and all(
        any(ours != theirs for ours, theirs in zip_longest(chunks(*heads[0]), chunks(*table))) for table in tables
    )


def _differ_in_pickles(paths: list[Path]) -> bool:
    if not paths:
        return False
    import torch

    weights = {
        name: each for path in paths for name, each in torch.load(path, "cpu", weights_only=True, mmap=True).items()
    }
    heads, tables = ([each for name, each in weights.items() if kind.fullmatch(name)] for kind in (_HEAD, _EMBEDDING))
    return bool(heads and tables) and not any(torch.equal(heads[0], table) for table in tables)
