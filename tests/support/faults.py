"""Kill a recipe, damage one of its files or fill its disk, then run the same command again. The benchmark uses this."""

import contextlib
import os
import re
import shutil
import signal
import sys
import threading
from typing import NamedTuple

from tests.support.ranks import Ranks
from tests.support.recipes import said_by, tiny

DAMAGES = ("zero half", "truncate", "flip a bit", "change a digit", "empty", "delete")
_WRITES = ("os.rename", "os.remove", "os.mkdir", "os.symlink", "os.link", "shutil.rmtree")


class Outcome(NamedTuple):
    fault: str
    verdict: str  # `same`, `named` or `other`.
    detail: str


def damage(file, how, rng):
    data = bytearray(b"" if file.is_symlink() else file.read_bytes())
    digits = [position for position, byte in enumerate(data[:100_000]) if chr(byte) in "0123456789"]
    if how == "delete" or not data:
        file.unlink()
        return
    if how == "zero half":
        data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)
    elif how == "truncate":
        del data[rng.randrange(len(data)) :]
    elif how == "empty":
        data.clear()
    elif how == "change a digit" and digits:
        data[rng.choice(digits)] ^= 1
    else:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def _fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def _run(command, root, fault=None, at_write=0, delay=0.0):
    """Run with the cache under `root`. Rank 0 strikes at its nth change to the file system, or `delay` after it."""
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    writes = 0

    def strike():
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        _fill(root)

    def count(event, arguments):
        nonlocal writes
        if event in _WRITES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            writes += 1
            if fault and writes == at_write and delay:
                threading.Timer(delay, strike).start()
            elif fault and writes == at_write:
                strike()

    if os.environ["RANK"] == "0":
        sys.addaudithook(count)
    return *said_by(command), writes


class Trials:
    """One recipe's unbroken run, and faults to hold against it. All of `root` is rewritten for each fault."""

    def __init__(self, recipe, settings, ranks, source, data, root, store):
        self.ranks, self.root, self.store = ranks, root, store
        self.command = tiny(recipe, source, data, root / "run", *settings)
        self._restore(None)
        self._start()
        shutil.copytree(root / "cache" / "composer-ext" / "traces", store / "new" / "cache" / "composer-ext" / "traces")
        self._restore("new")  # Tracing would take most of a tiny run's time.
        code, output, self.writes = self._start()
        assert code == 0, output
        self.expected = self._result()
        self.states = [self._keep("finished")]

    def _start(self, *fault):
        """Return rank 0's exit code, output and number of writes. A traceback has the code None."""
        ranks = Ranks(self.ranks, _run, self.command, self.root, *fault)
        ranks.processes[0].join(120)
        ranks.kill()
        _, [result, *_] = ranks.wait(0)
        return result if isinstance(result, tuple) else (None, result or "killed", 0)

    def _result(self):
        """Return every byte of the exported models, and whether there is a report."""
        run = self.root / "run"
        paths = [path for name in ("huggingface", "adapter") for path in (run / name).glob("[!.]*")]
        contents = {path.relative_to(run): path.read_bytes() for path in paths if path.name != "adapter_config.json"}
        return contents, (run / "report.html").exists()

    def _keep(self, name):
        shutil.copytree(self.root, self.store / name, symlinks=True)
        return name

    def _restore(self, name):
        for path in self.root.iterdir():
            shutil.rmtree(path)
        if name is not None:
            shutil.copytree(self.store / name, self.root, symlinks=True, dirs_exist_ok=True)

    def _judge(self, fault, cause=None):
        """Run the same command again. It may stop only with a message that holds `cause`."""
        code, output, _ = self._start()
        if code == 0 and self._result() == self.expected:
            return Outcome(fault, "same", "")
        message = output.strip().splitlines()[-3:]
        is_named = code in (1, 2) and cause is not None and any(cause in line for line in message)
        return Outcome(fault, "named" if is_named else "other", f"exit code {code}: " + " ".join(message))

    def kill(self, rng):
        self._restore("new")
        while (
            self._start("kill", at_write := rng.randint(1, self.writes), rng.choice([0, rng.uniform(0, 0.1)]))[0] == 0
        ):
            self._restore("new")  # It finished first.
        if len(self.states) < 40:
            self.states.append(self._keep(f"killed-{len(self.states)}"))
        return self._judge(f"kill at write {at_write}")

    def damage(self, rng):
        """Damage one file of the folder or the cache, of a finished run or of one that was killed."""
        state = "finished" if rng.random() < 0.3 else rng.choice(self.states)
        self._restore(state)
        file = rng.choice(sorted(path for path in self.root.rglob("*") if not path.is_dir() or path.is_symlink()))
        how = rng.choice(DAMAGES)
        damage(file, how, rng)
        return self._judge(f"{how} {file.relative_to(self.root)} of {state}", cause=_named_part(file))

    def fill_disk(self, rng):
        """`root` must be a small file system of its own. The first run must say so, and the second has room again."""
        self._restore("new")
        at_write = rng.randint(1, self.writes)
        code, output, _ = self._start("full", at_write)
        (self.root / "filler").unlink(missing_ok=True)
        fault = f"full disk at write {at_write}"
        says_so = "no space left" in output.lower() or "GiB free" in output or "of disk, and has" in output
        if code is None or "Traceback" in output or (code != 0 and not says_so):
            return Outcome(fault, "other", f"exit code {code}: {output[-600:]}")
        return self._judge(fault)


def _named_part(file):
    """A message may name a damaged checkpoint as a whole."""
    checkpoint = re.search(r"ep\d+-ba\d+", str(file))
    return checkpoint[0] if checkpoint else file.name
