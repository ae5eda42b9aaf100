"""Find the domains in `data_local`, and which of their files are held out."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from composer_ext import files, stack
from composer_ext.data.reading import builtin, mds, records
from composer_ext.data.reading.chats import FIELDS as CHAT_FIELDS
from composer_ext.data.reading.chats import is_chat
from composer_ext.data.reading.mirror import mirror
from composer_ext.data.reading.run_folders import is_run_folder
from composer_ext.errors import ConfigError, DataError, first_line

log = logging.getLogger(__name__)

# What a recipe takes: text and chats, only chats, or only chats that have a rejected answer.
Reads = Literal["anything", "chats", "pairs"]

_HELD_OUT = ("val", "test", "eval")
_HELD_OUT_WORD = re.compile("(val|valid|validation|test|tests|testing|eval|evaluation|dev|heldout|holdout)(set)?")
_HELD_OUT_FOLDER = re.compile(
    r"(val|valid|validation|test|eval|evaluation|(held|hold)[_-]?out)(set)?([_.-].*)?|(dev|testing)([_-]?set)?",
    re.IGNORECASE,
)
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
_MOST_NAMED = 5
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]+))?")


@dataclass(frozen=True)
class Source:
    """One file, or one split of a data set."""

    name: str
    version: Callable[[], Any]  # What it returns changes when the contents do. It may read them all.
    reader: Callable[[Collection[str]], Iterator[records.Record]]  # It may leave blank all but the fields it is given.
    size: int  # About how many bytes it has.

    def read(self, chats: bool = False) -> Iterator[records.Record]:
        return self.reader(CHAT_FIELDS if chats else records.TEXT_FIELDS)

    def holds_chats(self) -> bool | None:
        """Go by its first record. Return None if it has none."""
        return next(map(is_chat, self.read()), None)


@dataclass(frozen=True)
class Domain:
    name: str
    train: list[Source]
    held_out: list[Source]


def _is_held_out(name: str) -> bool:
    """Say so from the words in the name of a file or a split."""
    name = re.sub(r"(?i)(held|hold)[ _-]?out", "heldout", name)
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return any(map(_HELD_OUT_WORD.fullmatch, words)) and not {"train", "training"} & set(words)


def is_held_out_file(data_local: str | None) -> bool:
    path = Path(data_local or ".").expanduser()
    return path.is_file() and _is_held_out(path.name)


def is_hub_name(data_local: str) -> bool:
    """Tell `owner/name` or `owner/name:subset` from a path, even a mistyped one."""
    path = Path(data_local)
    return bool(_HUB_NAME.fullmatch(data_local)) and not path.parent.exists() and not records.format_of(path)


def is_remote(data_local: str | None) -> bool:
    return data_local is not None and ("://" in data_local or is_hub_name(data_local))


def find_domains(
    data_local: str | None, reads: Reads = "anything", save_folder: str | None = None, download: bool = True
) -> list[Domain]:
    """List the domains, sorted by name. What runs have written among them is left out.

    Without `download`, those of remote data have the right names, but cannot be read.
    """
    if data_local is None:
        return [Domain(name, [_builtin_source(name, read)], []) for name, read in builtin.DOMAINS[reads].items()]
    if is_hub_name(data_local):
        return [_hub_domain(data_local) if download else Domain(_hub_domain_name(data_local), [], [])]
    root = mirror(data_local, download) if "://" in data_local else Path(data_local).expanduser().resolve()
    if not root.exists():
        raise ConfigError(f"data_local: there is no file or folder {data_local}.")
    if root.is_file():
        if not records.format_of(root):
            raise DataError(f"{root}: unknown kind of file. {records.FORMATS}")
        return [Domain(files.printable(root.name.split(".")[0]), train=[_file_source(root)], held_out=[])]

    by_domain: dict[str, list[Path]] = {}
    merged: list[Path] = []  # LLM-Shearing keeps every domain's held-out samples in one folder, eval_merge.
    if save_folder is not None:
        _refuse_to_save_among_data(save_folder, data_local, root)
    found = list(_files(root))
    data = _data_among(found, root, reads)
    for path in data:
        top = path.relative_to(root).parts[0]
        in_root_domain = _is_in_root_domain(path, root)
        is_held_out_mds = in_root_domain and top.lower().startswith(_HELD_OUT) and path.name == mds.INDEX
        if is_held_out_mds and mds.names_its_domains(path.parent):
            merged.append(path)
        else:
            by_domain.setdefault(root.name if in_root_domain else top, []).append(path)
    if not by_domain:
        raise DataError(f"{root}: this folder holds no data files to train on. {records.FORMATS}")
    _log_skipped(sorted(set(found) - set(data)), root)
    domains = [_folder_domain(files.printable(name), root, paths) for name, paths in sorted(by_domain.items())]
    for domain in domains:
        only_set = None if domain.name == files.printable(root.name) else domain.name
        domain.held_out.extend(_file_source(path, only_set) for path in merged)
    return domains


def _builtin_source(name: str, read: Callable[[], Iterator[records.Record]]) -> Source:
    return Source(f"the built-in {name} corpus", lambda: builtin.VERSION, lambda fields: read(), builtin.SIZE)


def _refuse_to_save_among_data(save_folder: str, data_local: str, root: Path) -> None:
    """Once a run has written there, that folder is never read as data again."""
    folder = Path(save_folder).expanduser().resolve()
    if "://" in data_local:
        folder = root / os.path.relpath(save_folder, data_local)
    if not folder.is_relative_to(root) or ".." in folder.parts or not folder.is_dir() or _is_ours(folder):
        return
    if found := next(filter(records.format_of, _files(folder)), None):
        raise ConfigError(
            f"save_folder: {save_folder} holds data of data_local, such as {found.name}.\n"
            "Choose another folder, such as a new one inside it."
        )


def _is_ours(folder: Path) -> bool:
    return folder.resolve() == files.cache_root().resolve() or is_run_folder([path.name for path in folder.iterdir()])


def _files(folder: Path) -> Iterator[Path]:
    """Yield those that may be data. For an MDS folder, yield only its index."""
    if mds.is_mds(folder):
        yield folder / mds.INDEX
        return
    for path in sorted(folder.iterdir()):
        if _NOT_DATA.fullmatch(path.name):
            continue
        if path.is_dir():
            if not _is_ours(path):
                yield from _files(path)
        else:
            yield path


def _data_among(paths: list[Path], root: Path, reads: Reads) -> list[Path]:
    """Markdown is text to train on. But beside records, or above the domains' folders, it is notes about the data."""

    def folder(path: Path) -> str:
        top = path.relative_to(root).parts[0]
        return "" if _is_in_root_domain(path, root) else top

    known = [path for path in paths if records.format_of(path)]
    with_notes = {folder(path) for path in known if records.format_of(path) not in (".md", ".txt")}
    if any(map(folder, known)) and all(records.format_of(path) == ".md" for path in known if not folder(path)):
        with_notes.add("")
    return [
        path
        for path in known
        if records.format_of(path) != ".md" or (reads == "anything" and folder(path) not in with_notes)
    ]


def _is_in_root_domain(path: Path, root: Path) -> bool:
    """A file at the top, or in a folder such as train/ or val/, is of the one domain that the root itself names."""
    top = path.relative_to(root).parts[0]
    return path.parent == root or top.lower() == "train" or _is_held_out_folder(top)


def _log_skipped(paths: list[Path], root: Path) -> None:
    if paths:
        examples = {(path.relative_to(root).parent, path.suffix): path.relative_to(root) for path in reversed(paths)}
        names = ", ".join(map(files.printable, sorted(examples.values())[:_MOST_NAMED]))
        log.warning("data_local: %d file(s) are not read as data, such as %s.", len(paths), names)


def _is_held_out_folder(name: str) -> bool:
    """Stricter than for files, since `dev_notes` or `unit_tests` may well name a domain."""
    return bool(_HELD_OUT_FOLDER.fullmatch(name))


def _folder_domain(name: str, root: Path, paths: list[Path]) -> Domain:
    domain = Domain(name, train=[], held_out=[])
    for path in paths:
        *folders, file = path.relative_to(root).parts
        if _is_held_out(file) or any(map(_is_held_out_folder, folders)):
            domain.held_out.append(_file_source(path))
        else:
            domain.train.append(_file_source(path))
    if not domain.train:
        raise DataError(
            f"{domain.held_out[0].name}: domain {name} has only held-out files, going by their names.\n"
            "Add a file to train on, such as train.jsonl, or rename what is not to be held out."
        )
    return domain


def _file_source(path: Path, domain: str | None = None) -> Source:
    """Its version is a checksum, since an edit can keep a file's size and its time."""
    if not path.exists():
        raise DataError(f"{path}: this link leads nowhere.")
    if path.name == mds.INDEX and mds.is_mds(path.parent):
        stack.require("streaming", "data_local")
        folder = path.parent
        name = f"{folder}, set {domain}" if domain else str(folder)
        return Source(
            name,
            version=lambda: [files.checksum(file) for file in mds.files_of(folder)],
            reader=lambda fields: mds.read(folder, domain),
            size=sum(file.stat().st_size for file in mds.files_of(folder)),
        )
    return Source(str(path), partial(files.checksum, path), partial(records.read, path), path.stat().st_size)


def _hub_domain_name(data_local: str) -> str:
    """Return the subset, or else the repository without its owner."""
    return re.split("[/:]", data_local)[-1]


def _hub_domain(data_local: str) -> Domain:
    stack.require("datasets", "data_local")
    import datasets

    name, _, subset = data_local.partition(":")
    try:
        splits = datasets.load_dataset(name, subset or None, trust_remote_code=False)
    except Exception as error:  # The library has no common base class for its errors.
        raise ConfigError(
            f"data_local: {data_local} is not a file or folder, nor a data set that loads: {first_line(error)}"
        ) from error

    def rows(split: str, fields: Collection[str]) -> Iterator[records.Record]:
        for number, row in enumerate(splits[split], 1):
            values = {name: records.without_nulls(value) for name, value in row.items()}
            yield records.Record(f"{data_local}, split {split}, row {number}", values)

    domain = Domain(_hub_domain_name(data_local), train=[], held_out=[])
    for split in sorted(splits):
        source = Source(
            f"{data_local}, split {split}",
            version=partial(getattr, splits[split], "cache_files"),
            reader=partial(rows, split),
            size=splits[split].data.nbytes,
        )
        if _is_held_out(split):
            domain.held_out.append(source)
        else:
            domain.train.append(source)
    if not domain.train:
        raise DataError(f"{data_local}: it has only held-out splits: {', '.join(splits)}.")
    return domain
