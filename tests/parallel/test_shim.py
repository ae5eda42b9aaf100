import copy
import dataclasses
import itertools

import pytest
from composer.utils import FSDPConfig

from composer_ext import resolve_fsdp_config
from composer_ext.parallel import fsdp_keys
from composer_ext.parallel.shim import save_format

SHARDS, REPLICAS = fsdp_keys.DEGREES


def test_null_stays_null():
    assert resolve_fsdp_config(None, 4) == (None, [])


@pytest.mark.parametrize(
    ("given", "ranks", "strategy", "format_"),
    [
        ({}, 1, "NO_SHARD", "sharded"),
        ({}, 2, "FULL_SHARD", "full"),
        ({"sharding_strategy": "no_shard"}, 2, "NO_SHARD", "sharded"),
        ({SHARDS: 1, REPLICAS: 4}, 4, "NO_SHARD", "sharded"),
        ({REPLICAS: 4, "fallback": "local"}, 4, "NO_SHARD", "local"),
        ({"offload_to_cpu": False, "fallback": "error"}, 1, "NO_SHARD", "full"),
        ({"state_dict_type": "local"}, 2, "FULL_SHARD", "local"),
        ({SHARDS: 2}, 4, "HYBRID_SHARD", "full"),
        ({"sharding_strategy": "HYBRID_SHARD", SHARDS: 8, REPLICAS: 4}, 2, "FULL_SHARD", "full"),
        ({"device_mesh": [2, 2], "sharding_strategy": "SHARD_GRAD_OP"}, 4, "_HYBRID_SHARD_ZERO2", "full"),
    ],
)
def test_the_effective_strategy_decides(given, ranks, strategy, format_):
    config, _ = resolve_fsdp_config(given, ranks)
    assert (config["sharding_strategy"], save_format(config)) == (strategy, format_)


def test_every_combination_is_pure_stable_and_fits_its_ranks():
    for strategy, shards, replicas, kind, ranks in itertools.product(
        fsdp_keys._CHOICES["sharding_strategy"], (-1, 1, 2, 3, 8), (None, -1, 1, 2, 4), fsdp_keys.FORMATS, (1, 2, 4, 6)
    ):
        given = {"sharding_strategy": strategy, SHARDS: shards, REPLICAS: replicas, "state_dict_type": kind}
        before = copy.deepcopy(given)
        config, changes = resolve_fsdp_config(given, ranks)
        assert given == before
        assert resolve_fsdp_config(config, ranks) == (config, [])
        altered = {key for key in {*given, *config} if given.get(key) != config.get(key)}
        assert altered - {SHARDS} <= {change.key for change in changes} <= altered
        assert len({change.key for change in changes}) == len(changes)
        degrees = [config.get(SHARDS, -1), config.get(REPLICAS, 1)]
        assert degrees.count(-1) == 1 or degrees[0] * degrees[1] == ranks
        assert (REPLICAS in config) == ("HYBRID" in config["sharding_strategy"])
        assert config["state_dict_type"] in ("full", "sharded")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sharding_stratgy": "NO_SHARD"}, "sharding_stratgy: unknown key. Did you mean sharding_strategy"),
        ({"sharding_strategy": "FULLSHARD"}, "Did you mean FULL_SHARD"),
        ({"state_dict_type": "shard"}, "Did you mean sharded"),
        ({"mixed_precision": {"param_dtype": "bf61"}}, "mixed_precision.param_dtype"),
        ({"cpu_offload": "maybe"}, "not true or false"),
        ({SHARDS: 0}, "not a positive whole number"),
        ({"device_mesh": [2], SHARDS: 4}, "they disagree"),
        ({"fallback": "error"}, "conflicts with NO_SHARD .there is one rank"),
        ("FULL_SHARD", "expected keys and values"),
    ],
)
def test_mistakes_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        resolve_fsdp_config(given, 1)


def test_old_keys_are_translated_or_explained():
    config, changes = resolve_fsdp_config({"min_params": 1e8, "device_mesh": [2]}, 2)
    assert config == {"sharding_strategy": "FULL_SHARD", SHARDS: 2}
    assert "min_params: removed (Composer wraps each transformer block" in str(changes[0])


def test_we_know_exactly_composers_keys():
    theirs = {field.name for field in dataclasses.fields(FSDPConfig) if field.init}
    assert set(fsdp_keys.KEYS) == theirs | {"offload_to_cpu", "fallback", "save_format"}
