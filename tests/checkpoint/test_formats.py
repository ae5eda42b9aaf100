"""What a save does to memory."""

import weakref
from unittest.mock import patch

import pytest
import torch

from composer_ext.checkpoint.reader import FORMATS
from composer_ext.checkpoint.saver import free_copy_between_saves
from composer_ext.checkpoint.snapshot import HostCopy, Piece, Snapshot
from composer_ext.checkpoint.tree import Slot
from tests.support.trainers import At, build


def snapshot_of(rows):
    slots = [Slot(f"model/{number}", row.shape, row.dtype) for number, row in enumerate(rows)]
    tree = {"state": {"model": {slot.key: slot for slot in slots}}}
    return Snapshot(tree, [Piece(slot, 0, row) for slot, row in zip(slots, rows, strict=True)])


@pytest.mark.parametrize("format_", FORMATS)
def test_a_save_keeps_no_hold_on_the_weights(format_, tmp_path):
    weights = [torch.ones(8) for _ in range(3)]
    storages = weakref.WeakSet(weight.untyped_storage() for weight in weights)
    assert len(storages) == 3
    FORMATS[format_].write(snapshot_of(weights), tmp_path / "checkpoint")
    del weights
    assert len(storages) == 0


def test_a_sharded_save_holds_one_copy_of_a_piece_at_a_time(tmp_path):
    copies, save = weakref.WeakSet(), torch.save
    held = []

    def counting_save(value, stream, **options):
        if isinstance(value, torch.Tensor):
            copies.add(value.untyped_storage())
            held.append(len(copies))
        save(value, stream, **options)

    with patch.object(torch, "save", counting_save):
        FORMATS["sharded"].write(snapshot_of(torch.ones(100, 8)), tmp_path / "checkpoint")  # Views, as under FSDP.
    assert held == [1] * 100


@pytest.mark.parametrize("is_kept", [True, False])
def test_the_copy_for_a_save_can_be_freed_once_it_is_written(is_kept, tmp_path):
    copies, detach, held = weakref.WeakSet(), HostCopy.detach, []

    def noting_detach(self, snapshot):
        detach(self, snapshot)
        copies.update(piece.data.untyped_storage() for piece in snapshot.pieces)

    callbacks = [At(4, lambda _: saver.wait()), At(5, lambda _: held.append(len(copies)))]
    trainer = build(tmp_path, saver={"save_interval": "3ba"}, callbacks=callbacks)
    saver = trainer.state.callbacks[-1]
    if not is_kept:
        free_copy_between_saves(saver)
    with patch.object(HostCopy, "detach", noting_detach):
        trainer.fit()
    assert [count > 0 for count in held] == [is_kept]
