import logging
import os
import threading

import pytest
import torch

from composer_ext import stack
from tests.support import models
from tests.support.ranks import free_port, on_ranks, remember_composers_commit
from tests.support.recipes import assert_trained, run_all, tiny
from tests.support.shared import made_once, shared_root


def pytest_addoption(parser):
    parser.addoption("--gpu-or-cpu", action="store_true", help="run the gpu tests on the CPU if there is no GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or item.config.getoption("gpu_or_cpu")):
        pytest.skip("there is no CUDA device")
    if item.get_closest_marker("foundry") and not stack.has("llmfoundry"):
        pytest.skip("llm-foundry is not installed")
    if item.get_closest_marker("pinned") and (stack.IS_CURRENT or not stack.has("llmfoundry")):
        pytest.skip("MPT and `llmfoundry train` need the pinned stack")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(shared_root(tmp_path_factory) / "cache")
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)  # Two workers share the cores, and OpenMP's threads spin while they wait for one.
    remember_composers_commit()
    with stack.without_hub_kernels():
        yield


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return made_once(tmp_path_factory, "source", models.save_model)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return made_once(tmp_path_factory, "corpus", models.save_corpus)


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    def write(folder):
        models.write_records(folder / "sums.jsonl", models.questions(100))

    return made_once(tmp_path_factory, "examples", write) / "sums.jsonl"


@pytest.fixture(scope="session")
def pruned(source, corpus, tmp_path_factory):
    """A finished run of the main job on one rank, with no FSDP."""

    def run(folder):
        on_ranks(1, run_all, tiny("prune", source, corpus, folder, "fsdp_config=null"))
        assert_trained(folder, start=folder / "cut")

    return made_once(tmp_path_factory, "pruned", run)


@pytest.fixture(scope="session")
def tokenizer():
    return models.tiny_tokenizer()


@pytest.fixture
def s3(tmp_path_factory):
    from tests.support.s3 import FaultyS3

    return FaultyS3(down=tmp_path_factory.mktemp("s3") / "down")


@pytest.fixture
def bucket(s3, monkeypatch):
    """An empty bucket on an S3 server of the test's own, on loopback."""
    import boto3
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    port = free_port()
    server = make_server("127.0.0.1", port, s3, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{port}"
    for name, value in {
        "S3_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    yield boto3.Session().resource("s3", endpoint_url=endpoint).create_bucket(Bucket=f"bucket{port}")
    server.shutdown()
