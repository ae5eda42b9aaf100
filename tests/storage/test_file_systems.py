"""File systems without links or locks, disks that are full or read-only, and a hub that cannot be reached."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import huggingface_hub
import pytest

from composer_ext.checkpoint.folder import Folder
from composer_ext.cli import main
from composer_ext.errors import ComposerExtError
from composer_ext.storage import lease, locks
from tests.support.models import largest_difference
from tests.support.ranks import Ranks, on_ranks
from tests.support.recipes import run_all, said_by, tiny, weights
from tests.support.trainers import At, train


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


def on_a_bucket_mount(*commands):
    sync = os.fsync

    def sync_files_only(descriptor):
        (refusing(errno.EINVAL) if Path(f"/proc/self/fd/{descriptor}").is_dir() else sync)(descriptor)

    missing = dict.fromkeys(("symlink", "link", "chmod"), refusing(errno.EOPNOTSUPP))
    with patch.multiple(os, **missing, fsync=sync_files_only), patch.object(fcntl, "flock", refusing(errno.ENOSYS)):
        run_all(*commands)


def test_a_run_needs_no_links_and_no_locks(source, examples, tmp_path):
    command, latest = tiny("spin", source, examples, tmp_path), tmp_path / "round-1" / "latest-rank0.pt"
    on_ranks(1, on_a_bucket_mount, [*command, "spin.rounds=1"], command, ["verify", str(latest)])
    assert latest.with_suffix(".pt.symlink").read_text() == "ep1-ba4-rank0.pt" and not latest.exists()
    assert (tmp_path / "huggingface" / "model.safetensors").exists()


@pytest.fixture
def without_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    monkeypatch.setattr(lease, "SECONDS", 0.9)
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.02)


def hold_on_another_node(prefix, marker):
    with (
        patch.object(fcntl, "flock", refusing(errno.ENOSYS)),
        patch.object(socket, "gethostname", lambda: "another-node"),
        patch.object(lease, "SECONDS", 0.9),
    ):
        assert locks.FileLock(prefix).try_acquire()
        marker.touch()
        time.sleep(60)


def holder_of(prefix, marker, function=hold_on_another_node):
    holder = Ranks(1, function, prefix, marker)
    while not marker.exists():
        assert holder.processes[0].is_alive(), holder.wait(0)
        time.sleep(0.02)
    return holder


def test_another_nodes_lock_holds_while_it_lives_and_lapses_after(without_flock, tmp_path):
    holder, folder = holder_of(f"{tmp_path}/", tmp_path / "marker"), Folder(str(tmp_path))
    with pytest.raises(ValueError, match="another run is using"):
        folder.lock()
    holder.kill()
    folder.lock()
    assert json.loads((tmp_path / ".lease").read_text())["pid"] == os.getpid()
    folder.unlock()


def test_without_flock_one_of_many_has_the_lock_at_a_time(without_flock, tmp_path):
    inside, most = [], []

    def work():
        with locks.waiting_for(tmp_path / "cache"):
            inside.append(1)
            time.sleep(0.05)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 4


def hold_here(prefix, marker):
    with patch.object(lease, "SECONDS", 0.3), locks.waiting_for(Path(prefix)):
        marker.touch()
        time.sleep(1.5)


@pytest.mark.parametrize("hung", [False, True])
def test_a_cache_lock_waits_for_a_slow_holder_and_not_for_a_hung_one(hung, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0.3)
    holder = holder_of(str(tmp_path / "cache"), tmp_path / "marker", hold_here)
    if hung:
        os.kill(holder.processes[0].pid, signal.SIGSTOP)
        with pytest.raises(ComposerExtError, match=f"process {holder.processes[0].pid} on .* stopped responding"):
            locks.waiting_for(tmp_path / "cache").__enter__()
    else:
        with locks.waiting_for(tmp_path / "cache"):
            assert holder.wait()[0] == [0]
    holder.kill()


def test_a_run_that_lost_its_folder_writes_no_more(tmp_path):
    def take_over(state):
        state.callbacks[-1].wait()
        (tmp_path / ".lease").write_text(json.dumps({"host": "other", "pid": 1, "until": time.time() + 60}))

    with pytest.raises(ComposerExtError, match="another run is using"):
        train(tmp_path, callbacks=[At(3, take_over)])
    assert Folder(str(tmp_path)).checkpoints() == ["ep0-ba2-rank0.pt"]


def with_files_of_at_most(size, command):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return said_by(command)


def test_a_disk_that_fills_outside_a_save_is_named(source, corpus, pruned, tmp_path):
    command = tiny("prune", source, corpus, tmp_path, "fsdp_config=null")
    [(code, output)] = on_ranks(1, with_files_of_at_most, 50_000, command)
    assert code == 1 and f"{tmp_path}/" in output.splitlines()[-1] and "File too large" in output.splitlines()[-1]
    on_ranks(1, run_all, command)
    assert largest_difference(weights(tmp_path), weights(pruned)) == 0


def with_a_read_only(folder, command):
    mkdir = os.mkdir

    def guarded(path, *arguments, **options):
        if Path(path).is_relative_to(folder):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        mkdir(path, *arguments, **options)

    with patch.object(os, "mkdir", guarded):
        return said_by(command)


def test_a_read_only_cache_is_named_with_its_cure(source, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    [(code, output)] = on_ranks(
        1, with_a_read_only, tmp_path / "cache", tiny("prune", source, corpus, tmp_path / "run")
    )
    assert code == 1 and "the file system is read-only" in output and "XDG_CACHE_HOME" in output


@pytest.mark.parametrize("kind", ["ProxyError", "SSLError"])
def test_a_proxy_or_tls_error_from_the_hub_is_explained(kind, corpus, tmp_path, capsys):
    client = type(huggingface_hub.get_session())
    library = sys.modules[client.__module__.partition(".")[0]]  # requests, or a version of httpx.
    error = getattr(getattr(library, "exceptions", library), kind, OSError)
    with patch.object(client, "send", side_effect=error("refused")):
        assert main(tiny("prune", "owner/absent", corpus, tmp_path)) == 2
    assert "the connection to huggingface.co failed: refused" in capsys.readouterr().err


def test_a_folder_that_is_removed_under_its_lock_is_released_quietly(tmp_path):
    (tmp_path / "work").mkdir()
    with patch.object(lease.log, "warning") as warning, locks.waiting_for(tmp_path / "work" / "file"):
        shutil.rmtree(tmp_path / "work")
    assert not warning.called and not any(tmp_path.iterdir())
