"""A run in a bucket, through outages, odd listings, readers and nodes that share a home directory."""

import os
import time
from unittest.mock import patch

import pytest
from composer.utils import S3ObjectStore
from safetensors.torch import load_file

from composer_ext.checkpoint.location import open_folder
from composer_ext.cli import main
from composer_ext.errors import ComposerExtError
from composer_ext.report.history import read_lines
from composer_ext.storage import object_store
from composer_ext.training.callbacks.progress import Progress
from tests.support.models import largest_difference
from tests.support.ranks import free_port, on_ranks
from tests.support.recipes import run_all, tiny, weights
from tests.support.trainers import FULL_SHARD, At, build, train


def through_an_outage(folder, down, fsdp, background):
    """The store goes down after batch 1, and comes back only once training has reached batch 5."""

    def fail(state):
        state.callbacks[-1].wait()
        down.touch()

    callbacks = [At(1, fail), At(5, lambda state: down.unlink(missing_ok=True))]
    saver = {"save_interval": "2ba", "asynchronous": background}
    return train(folder, fsdp, saver=saver, callbacks=callbacks, microbatch=6)


@pytest.mark.parametrize(
    ("ranks", "fsdp", "background"), [(1, None, False), pytest.param(2, FULL_SHARD, True, marks=pytest.mark.slow)]
)
def test_training_goes_on_through_an_outage(ranks, fsdp, background, bucket, s3, tmp_path):
    folder = f"s3://{bucket.name}/run"
    trained = on_ranks(ranks, through_an_outage, folder, s3.down, fsdp, background)[0]
    saved = open_folder(folder).checkpoints()
    assert (saved[0], saved[-1]) == ("ep1-ba6-rank0.pt", "ep0-ba2-rank0.pt")
    # What waited for the store is the model of its own batch, though training went on.
    assert largest_difference(train(tmp_path, load_path=f"{folder}/{saved[-1]}"), trained) < 1e-5


def test_an_outage_that_lasts_ends_the_run_with_its_cause(bucket, s3, monkeypatch):
    monkeypatch.setattr(object_store, "OUTAGE_SECONDS", 0.5)
    with pytest.raises(ComposerExtError, match="it has not answered for"):
        train(f"s3://{bucket.name}/run", callbacks=[At(1, lambda state: s3.down.touch())])


def test_a_store_that_never_answers_is_given_up_sooner(bucket, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(object_store, "FIRST_CONTACT_SECONDS", 0.1)
    with pytest.raises(ComposerExtError, match="has not answered for 0 s: Could not connect"):
        open_folder(f"s3://{bucket.name}/run").checkpoints()


def test_an_empty_page_hides_no_checkpoint(bucket, s3):
    folder = f"s3://{bucket.name}/run"
    train(folder, max_duration="2ba")
    s3.starts_with_empty_page = True
    assert S3ObjectStore(bucket.name).list_objects("run/") == []  # Once Composer's works, ours can go.
    trainer = build(folder, autoresume=True)
    trainer.close()
    assert trainer.state.timestamp.batch == 2


def reported_on_at_batch_3(command, folder):
    def batch_start(_, state, logger):
        if state.timestamp.batch == 3:
            assert main(["report", folder]) == 0

    with patch.object(Progress, "batch_start", batch_start):
        run_all(command)


@pytest.mark.slow
def test_a_report_on_a_running_job_leaves_its_metrics(bucket, source, corpus, tmp_path):
    folder = f"s3://{bucket.name}/run"
    on_ranks(1, reported_on_at_batch_3, tiny("continue_pretrain", source, corpus, folder), folder)
    bucket.download_file("run/metrics.jsonl", tmp_path / "metrics")
    assert [row["batch"] for row in read_lines(tmp_path / "metrics") if "loss/train/total" in row] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_edits_to_a_result_in_a_bucket_are_kept(bucket, source, corpus):
    command = tiny("continue_pretrain", source, corpus, f"s3://{bucket.name}/run", "max_duration=1ba")
    on_ranks(1, run_all, command)
    for number in (1, 2):
        bucket.put_object(Key="run/huggingface/generation_config.json", Body=f'{{"top_k": {number}}}')
        on_ranks(1, run_all, command)
    for number in (1, 2):
        kept = bucket.Object(f"run/huggingface.replaced-{number}/generation_config.json")
        assert kept.get()["Body"].read().decode() == f'{{"top_k": {number}}}'


def test_a_run_is_not_saved_among_remote_data(bucket, source, capsys):
    bucket.put_object(Key="data/pets/train.jsonl", Body='{"text": "A cat."}')
    _, *arguments = tiny("continue_pretrain", source, f"s3://{bucket.name}/data", f"s3://{bucket.name}/data/pets")
    assert main(["check", *arguments]) == 2 and "holds data of data_local" in capsys.readouterr().err


def as_nodes(*commands):
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    download = S3ObjectStore.download_object

    def slow_on_one_node(*arguments, **options):
        download(*arguments, **options)
        time.sleep(0.02 * int(os.environ["RANK"]))

    with patch.object(S3ObjectStore, "download_object", slow_on_one_node):
        run_all(*commands)


@pytest.mark.slow
def test_nodes_can_share_a_home_directory(bucket, source, corpus, pruned, tmp_path):
    command = tiny("prune", source, corpus, f"s3://{bucket.name}/run", "fsdp_config.state_dict_type=sharded")
    on_ranks(2, as_nodes, command)
    bucket.Object("run/huggingface/config.json").delete()
    on_ranks(2, as_nodes, command)
    bucket.download_file("run/huggingface/config.json", tmp_path / "config.json")
    bucket.download_file("run/huggingface/model.safetensors", tmp_path / "result")
    assert largest_difference(load_file(tmp_path / "result"), weights(pruned)) < 1e-5
