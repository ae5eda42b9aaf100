import os

import pytest
import torch

from tests.support import models
from tests.support.ranks import free_port


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)  # Two workers share the cores, and OpenMP's threads spin while they wait for one.


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return models.save_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return models.write_records(tmp_path_factory.mktemp("examples") / "sums.jsonl", models.questions(100))


@pytest.fixture(scope="session")
def tokenizer():
    return models.tiny_tokenizer()


@pytest.fixture
def bucket(monkeypatch):
    """An empty bucket on an S3 server of the test's own, on loopback."""
    import boto3
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{port}"
    for name, value in {
        "S3_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    yield boto3.Session().resource("s3", endpoint_url=endpoint).create_bucket(Bucket=f"bucket{port}")
    server.stop()
