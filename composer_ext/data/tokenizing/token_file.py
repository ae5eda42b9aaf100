"""Documents as tokens on disk."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

VERSION = 4
TOKEN = np.dtype("<u4")
# Added to a chat's ids: of the tokens that are trained on, and of a worse answer that follows the last.
ANSWER, REJECTED = 1 << 31, 1 << 30
_OFFSET, _DIGEST = np.dtype("<i8"), np.dtype("<u8")


class Span(NamedTuple):
    """Tokens `start:stop` of a token file."""

    start: int
    stop: int


class TokenFile:
    """Documents end to end in `tokens`, with the offset of each, and of the end, in `offsets`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = json.loads((folder / "index.json").read_text())
        self.size: int = index["tokens"]
        self.documents: int = index["documents"]
        self.digest: str = index["digest"]
        self.counts: dict[str, int] = index.get("counts", {})

    def read(self, start: int, count: int) -> np.ndarray:
        return np.fromfile(self.folder / "tokens", TOKEN, count, offset=start * TOKEN.itemsize)

    def offsets(self) -> np.ndarray:
        return np.fromfile(self.folder / "offsets", _OFFSET)

    def digests(self) -> np.ndarray:
        """Return one for each document, without any rejected answer."""
        return np.fromfile(self.folder / "digests", _DIGEST)

    def span(self, document: int) -> Span:
        start, stop = np.fromfile(self.folder / "offsets", _OFFSET, 2, offset=document * _OFFSET.itemsize)
        return Span(int(start), int(stop))


def write(folder: Path, parts: Iterable[tuple[np.ndarray, np.ndarray]], counts: Counter[str]) -> None:
    """Each part is the tokens of some documents, and their lengths. `counts` is read after the last."""
    folder.mkdir()
    size = documents = 0
    digest = xxhash.xxh3_64()
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "offsets").open("wb") as offsets,
        (folder / "digests").open("wb") as digests,
    ):
        offsets.write(np.array(0, _OFFSET).tobytes())
        for ids, lengths in parts:
            data = ids.astype(TOKEN).tobytes()
            tokens.write(data)
            digest.update(data)
            offsets.write((size + lengths.cumsum()).astype(_OFFSET).tobytes())
            digests.write(_digests(ids.astype(TOKEN), lengths).tobytes())
            size += len(ids)
            documents += len(lengths)
    index = {"version": VERSION, "tokens": size, "documents": documents, "digest": digest.hexdigest(), "counts": counts}
    (folder / "index.json").write_text(json.dumps(index))


def _digests(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    is_kept = (ids & REJECTED) == 0
    bounds = np.append(0, is_kept.cumsum())[np.append(0, lengths.cumsum())] * TOKEN.itemsize
    data = memoryview(ids[is_kept].tobytes())
    spans = itertools.pairwise(bounds.tolist())
    return np.array([xxhash.xxh3_64_intdigest(data[start:stop]) for start, stop in spans], _DIGEST)
