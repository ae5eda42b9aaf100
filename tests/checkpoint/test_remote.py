import os
import re
from unittest.mock import patch

import pytest

from composer_ext.cli import main
from composer_ext.parallel import collectives
from composer_ext.storage.object_store import ObjectStore
from tests.support.models import largest_difference
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, tiny, weights
from tests.support.trainers import FULL_SHARD, build, train, train_each


def keys(bucket):
    return {item.key for item in bucket.objects.all()}


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["full", "sharded", "local"])
def test_a_run_saves_rotates_and_resumes_in_a_bucket(bucket, format_, tmp_path):
    folder, saver = (
        f"s3://{bucket.name}/runs/a",
        {"format": format_, "num_checkpoints_to_keep": 2, "save_interval": "1ba"},
    )
    on_ranks(2, train_each, {"folder": folder, "fsdp": FULL_SHARD, "saver": saver, "max_duration": "3ba"})
    assert {key.split("/")[2][:7] for key in keys(bucket) if "/ep" in key} == {"ep0-ba2", "ep0-ba3"}
    assert main(["verify", f"{folder}/latest-rank0.pt"]) == 0

    victim = max(key for key in keys(bucket) if "ba3" in key and "manifest" not in key)
    bucket.put_object(Key=victim, Body=b"torn")
    bucket.put_object(Key="runs/a/ep1-ba5/rank0.safetensors", Body=b"an upload that was never committed")
    trainer = build(folder, saver=saver, autoresume=True)
    assert trainer.state.timestamp.batch == 2
    with pytest.raises(ValueError, match="another run is using"):
        build(folder, autoresume=True)
    trainer.fit()
    [earlier] = {
        "/".join(key.split("/")[:3])
        for key in keys(bucket)
        if "ba5" in key and "json" not in key and (format_ != "full" or ".pt" in key)
    }
    assert largest_difference(train(tmp_path / "next", load_path=f"s3://{bucket.name}/{earlier}"), train()) < 1e-5


def test_stock_composer_follows_our_remote_link(bucket):
    train(f"s3://{bucket.name}/run", max_duration="2ba")
    assert largest_difference(train(load_path=f"s3://{bucket.name}/run/latest-rank0.pt.symlink"), train()) == 0


def test_a_missing_bucket_is_a_clear_error(bucket):
    with pytest.raises(ValueError, match="s3://absent/run: this remote folder cannot be used"):
        build("s3://absent/run")


@pytest.mark.slow
def test_a_recipe_moves_between_machines_through_a_bucket(bucket, source, corpus, tmp_path, monkeypatch):
    folder, constant = f"s3://{bucket.name}/run", "scheduler=null"
    on_ranks(2, run_all, tiny("prune", source, corpus, folder, constant, "max_duration=4ba"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    on_ranks(1, run_all, *(tiny("prune", source, corpus, where, constant) for where in (folder, tmp_path / "local")))
    assert {"run/summary.json", "run/config.yaml", "run/metrics.jsonl", "run/huggingface/config.json"} <= keys(bucket)
    (tmp_path / "huggingface").mkdir()
    bucket.download_file("run/huggingface/model.safetensors", tmp_path / "huggingface" / "model.safetensors")
    assert largest_difference(weights(tmp_path), weights(tmp_path / "local")) < 1e-5


def resuming_on_own_machine(folder, saver):
    """Return the files of a checkpoint that this rank, as a machine of its own, downloads."""
    os.environ.update(NODE_RANK=str(collectives.rank()), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    with patch.object(ObjectStore, "download", autospec=True, side_effect=ObjectStore.download) as downloads:
        trainer = build(folder, FULL_SHARD, saver=saver, autoresume=True, max_duration="3ba")
    assert trainer.state.timestamp.batch == 2
    trainer.close()
    return {call.args[1].rpartition("/")[2] for call in downloads.call_args_list if "ep0-ba2/" in call.args[1]}


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["sharded", "local"])
def test_a_machine_downloads_only_the_shards_that_it_reads(bucket, format_):
    folder, saver = f"s3://{bucket.name}/run", {"format": format_}
    on_ranks(4, train_each, {"folder": folder, "fsdp": FULL_SHARD, "saver": saver, "max_duration": "2ba"})
    first, *_, last = (
        {re.search(r"\d|$", name)[0] for name in names} for names in on_ranks(4, resuming_on_own_machine, folder, saver)
    )
    assert "0" in first and "3" not in first and "3" in last and "1" not in last
