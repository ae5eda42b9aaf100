"""Damage, kills, signals, full disks and failing ranks."""

import errno
import os
import random
import resource
import shutil
import signal
import threading
from unittest.mock import patch

import pytest

from composer_ext import machine
from composer_ext.checkpoint import manifest
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.formats import full, local, sharded
from composer_ext.cli import main
from composer_ext.errors import SaveError
from tests.support.kills import kill_and_check
from tests.support.models import largest_difference
from tests.support.ranks import Ranks, on_ranks
from tests.support.shared import made_once
from tests.support.trainers import FULL_SHARD, At, Counter, build, train, train_each

FORMATS = ("full", "sharded", "local")
DROPOUT = {"attention_dropout": 0.2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def save(root):
        common = {"fsdp": FULL_SHARD, "max_duration": "4ba", "microbatch": 12}
        on_ranks(2, train_each, *({"folder": root / name, "saver": {"format": name}, **common} for name in FORMATS))

    return made_once(tmp_path_factory, "each_format", save)


def newest(folder):
    return folder / Folder(str(folder)).checkpoints()[0]


def damage(checkpoint, how, rng):
    file = checkpoint if checkpoint.is_file() else rng.choice(sorted(checkpoint.iterdir()))
    data = bytearray(file.read_bytes())
    if how == "truncate":
        file.write_bytes(data[: rng.randrange(len(data) - 2)])
    elif how == "flip":
        start = rng.randrange(len(data) - 8)
        data[start : start + 8] = bytes(byte ^ 0x80 for byte in data[start : start + 8])
        file.write_bytes(data)
    else:
        file = next(checkpoint.glob("*1*"))  # The second rank's shard.
        file.unlink()
    return file


@pytest.mark.parametrize(
    ("format_", "how"),
    [(f, how) for f in FORMATS for how in ("truncate", "flip", "delete") if (f, how) != ("full", "delete")],
)
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(runs, format_, how, tmp_path, capsys, caplog):
    folder = shutil.copytree(runs / format_, tmp_path / "run", symlinks=True)
    checkpoint = newest(folder)
    assert main(["verify", str(checkpoint)]) == 0
    file = damage(checkpoint, how, random.Random(format_ + how))
    assert main(["verify", str(checkpoint)]) == 2
    assert str(file) in capsys.readouterr().err
    with pytest.raises(ValueError, match=file.name):
        build(tmp_path / "other", load_path=str(checkpoint))

    trainer = build(folder, autoresume=True, saver={"format": format_, "num_checkpoints_to_keep": 1})
    assert trainer.state.timestamp.batch == 2
    assert f"Passing over {checkpoint.name}" in caplog.text
    trainer.fit()
    assert (folder / f"{checkpoint.name}.replaced-1").exists()
    assert main(["verify", str(folder / "latest-rank0.pt")]) == 0


def test_damage_to_stock_composers_checkpoints_is_noticed(tmp_path):
    train(save_folder=str(tmp_path), max_duration="1ba")
    file = newest(tmp_path)
    assert main(["verify", str(file)]) == 0
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = b"\x7f" * 4096
    file.write_bytes(data)
    assert main(["verify", str(file)]) == 2


def test_a_run_with_only_damaged_checkpoints_does_not_restart(runs, tmp_path):
    folder = shutil.copytree(runs / "local", tmp_path / "run", symlinks=True)
    for checkpoint in folder.glob("ep*"):
        (checkpoint / "rank1.safetensors").unlink()
    with pytest.raises(ValueError, match="every checkpoint"):
        build(folder, autoresume=True)
    assert len(list(folder.glob("ep*"))) == 2


def test_a_newer_format_is_not_mistaken_for_damage(runs, tmp_path):
    folder = shutil.copytree(runs / "local", tmp_path / "run", symlinks=True)
    (newest(folder) / manifest.NAME).write_text('{"version": 99}')
    with pytest.raises(ValueError, match="Upgrade"):
        build(folder, autoresume=True)


def test_a_dangling_link_and_a_half_written_save_need_no_clean_up(runs, tmp_path):
    folder = shutil.copytree(runs / "sharded", tmp_path / "run", symlinks=True)
    (folder / ".saving").mkdir()
    newest(folder).rename(folder / ".saving" / "ep0-ba4")
    trainer = build(folder, autoresume=True, saver={"format": "sharded"})
    assert trainer.state.timestamp.batch == 2
    trainer.fit()
    assert (folder / "latest-rank0.pt").resolve().name == "ep1-ba6"


def test_rotation_goes_on_after_a_resume_in_another_format(tmp_path):
    train(tmp_path, saver={"num_checkpoints_to_keep": 2, "save_interval": "1ba"}, max_duration="3ba")
    train(tmp_path, saver={"num_checkpoints_to_keep": 2, "format": "local"}, autoresume=True)
    assert sorted(path.name for path in tmp_path.glob("ep*")) == ["ep0-ba4", "ep1-ba6"]


def test_a_used_folder_is_not_overwritten_and_a_live_one_is_refused(tmp_path):
    first = build(tmp_path)
    with pytest.raises(ValueError, match="another run is using"):
        build(tmp_path, autoresume=True)
    assert "another run is using" in Ranks(1, train, tmp_path).wait()[1][0]
    first.fit()
    with pytest.raises(ValueError, match="would overwrite"):
        train(tmp_path)


def interrupted(folder, fsdp, batch, number):
    def send(state):
        if os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(int(os.environ["WORLD_SIZE"]) - 1):
            os.kill(os.getpid(), number)

    saver = {"save_interval": "100ba", "format": FORMATS[batch % 3]}
    return train(folder, fsdp, saver=saver, sizes=DROPOUT, autoresume=True, callbacks=[At(batch, send)])


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, None), pytest.param(2, FULL_SHARD, marks=pytest.mark.slow)])
def test_three_interruptions_leave_identical_weights(ranks, fsdp, tmp_path):
    for batch, number in ((2, signal.SIGTERM), (3, signal.SIGINT), (4, signal.SIGTERM)):  # Batch 4 ends an epoch.
        assert Ranks(ranks, interrupted, tmp_path, fsdp, batch, number).wait()[0] == [143] * ranks
        assert f"ba{batch}" in newest(tmp_path).name
    common = {"fsdp": fsdp, "sizes": DROPOUT}
    resumed, unbroken = on_ranks(ranks, train_each, {**common, "folder": tmp_path, "autoresume": True}, common)[0]
    assert largest_difference(resumed, unbroken) == 0


@pytest.mark.parametrize(("seed", "ranks"), [(0, 1), (1, 2), (2, 1), (3, 2)])
def test_a_kill_loses_nothing_committed(seed, ranks, tmp_path):
    rng = random.Random(seed)
    batches = [
        kill_and_check(tmp_path, ranks, FORMATS[seed % 3], during_save, rng).batch for during_save in (True, False)
    ]
    assert batches == sorted(batches)


def short_of_memory(folder):
    with patch.object(machine, "available_memory", return_value=0):
        return train(folder, FULL_SHARD, saver={"format": "full"})


def test_with_no_host_memory_a_save_streams_and_falls_back(tmp_path):
    weights = on_ranks(2, short_of_memory, tmp_path / "run")[0]
    assert manifest.format_of(newest(tmp_path / "run")) == "sharded"
    loaded = train(tmp_path / "next", load_path=str(tmp_path / "run" / "ep0-ba4"))
    assert largest_difference(weights, loaded) < 1e-5


def one_rank_cannot_shard(folder):
    broken = patch.object(sharded, "_append", side_effect=OSError("broken"))
    start = At(1, lambda state: os.environ["RANK"] == "1" and broken.start())
    train(folder, FULL_SHARD, saver={"format": "sharded"}, callbacks=[start])


def test_all_ranks_fall_back_when_one_fails(tmp_path):
    on_ranks(2, one_rank_cannot_shard, tmp_path)
    assert [manifest.format_of(path) for path in tmp_path.glob("ep*")] == ["local"] * 3


def one_rank_fails(folder, how):
    def fail(state):
        if os.environ["RANK"] == "1" and how == "crash":
            raise RuntimeError("a bug on one rank")
        if os.environ["RANK"] == "1":  # The kernel now refuses to let this rank's files grow.
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    def finish_saving(state):
        state.callbacks[-1].wait()

    train(folder, FULL_SHARD, saver={"format": "sharded"}, callbacks=[At(3, finish_saving), At(3, fail)])


@pytest.mark.parametrize(("how", "message"), [("crash", "a bug on one rank"), ("disk", "File too large")])
def test_a_failure_on_one_rank_ends_all_and_keeps_earlier_checkpoints(how, message, tmp_path):
    codes, errors = Ranks(2, one_rank_fails, tmp_path, how).wait(seconds=45)  # Less than the collectives' time-out.
    assert codes == [1, 1]
    assert message in errors[1]
    assert newest(tmp_path).name == "ep0-ba2"
    manifest.verify(newest(tmp_path))


def test_a_full_disk_in_the_background_is_reported(tmp_path):
    def fill(state):
        state.callbacks[-1].wait()
        patches.start()

    patches = patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    try:
        with pytest.raises(SaveError, match="Earlier ones are whole[^$]*the disk is full"):
            train(tmp_path, callbacks=[At(5, fill)])
    finally:
        patches.stop()
    assert newest(tmp_path).name == "ep0-ba4-rank0.pt"
    manifest.verify(newest(tmp_path))


def test_the_trial_finds_problems_before_the_first_step(tmp_path):
    trainer = build(tmp_path / "small")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    with patch.object(shutil, "disk_usage", return_value=usage), pytest.raises(ValueError, match="GiB free"):
        trainer.fit()
    counter = Counter()
    counter.state["odd"] = random.Random()
    second = build(tmp_path / "odd", saver={"format": "local"}, callbacks=[counter])
    with pytest.raises(SaveError, match="state/callbacks/Counter/odd is a Random"):
        second.fit()
    assert trainer.state.timestamp.batch == second.state.timestamp.batch == 0


def unshared(root):
    train(root / os.environ["RANK"], FULL_SHARD)


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    codes, errors = Ranks(2, unshared, tmp_path).wait()
    assert codes == [1, 1]
    assert all("all machines share" in error for error in errors)


@pytest.mark.parametrize("module", [full, local])
def test_training_goes_on_while_a_save_is_written_and_does_not_alter_it(module, tmp_path):
    go_on, write = threading.Event(), module.write

    def held_back(snapshot, path):
        assert path.name == "trial" or go_on.wait(30)
        return write(snapshot, path)

    saver = {"format": module.__name__.rpartition(".")[2], "save_interval": "3ba"}
    with patch.object(module, "write", held_back):
        weights = train(tmp_path / "run", saver=saver, callbacks=[At(5, lambda state: go_on.set())])
    [saved] = [path for path in (tmp_path / "run").glob("ep0-ba3*") if path.suffix != ".json"]
    assert manifest.format_of(saved) == saver["format"]
    assert largest_difference(train(tmp_path / "next", load_path=str(saved)), weights) == 0


def test_leftovers_of_a_failed_format_do_not_mislead(runs, tmp_path):
    checkpoint = shutil.copytree(newest(runs / "local"), tmp_path / "ep0-ba4")
    shutil.copy(newest(runs / "sharded") / "__0_0.distcp", checkpoint)
    assert largest_difference(train(tmp_path / "next", load_path=str(checkpoint)), train()) < 1e-5
