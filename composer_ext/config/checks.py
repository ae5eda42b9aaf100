"""Hold a config against itself, the model's config.json and the data's file names, before any long work."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer_ext import files, stack
from composer_ext.checkpoint.folder import Folder
from composer_ext.config import hf_checkpointer
from composer_ext.config.components import check_components, enabled
from composer_ext.config.job import Job
from composer_ext.config.load import overridden
from composer_ext.config.recipe import Recipe
from composer_ext.config.schema import Config, Mixture
from composer_ext.config.targets import Targets
from composer_ext.config.tasks import check_tasks
from composer_ext.config.teacher import check_teacher
from composer_ext.config.unused import unused_keys
from composer_ext.data.reading import sources
from composer_ext.errors import ConfigError, suggest
from composer_ext.models import hub
from composer_ext.models.architecture import Shape
from composer_ext.models.families import FAMILIES
from composer_ext.parallel.shim import Resolution, resolve
from composer_ext.pruning.methods import METHODS

_UNSUPPORTED_FSDP = {
    "load_planner": "checkpoints are read without a planner",
    "save_planner": "checkpoints are written without a planner",
    "sharded_ckpt_prefix_dir": "checkpoints have Composer's default names",
    "ignored_modules": "a YAML file cannot name modules",
    "process_group": "use data_parallel_shard_degree",
}


def check(
    config: Config,
    recipe: Recipe,
    world_size: int,
    pinned: Mapping[str, str],
    download: bool,
    chosen: Shape | None = None,
    kept_tokens: list[int] | None = None,
) -> Job:
    """`pinned` has the hub commits that a resumed run started with, and `chosen` any shape that it has settled on.

    Without `kept_tokens`, a vocabulary of `auto` is taken to be the smallest.
    """
    check_components(config)
    fsdp = resolve(config.fsdp_config, world_size)
    _check_fsdp(config, fsdp)
    _check_keys_together(config)
    for key, reason in recipe.refused.items():
        if config.is_set(key):
            raise ConfigError(f"{key}: {reason}")
    _check_packing(config)
    _check_memory(config)
    _check_foundry_model(config, recipe)

    _check_paths(config)
    _require_libraries(config)
    tasks, foundry_tasks = check_tasks(config)
    if not config.model.use_auth_token:
        hub.send_no_login()
    commits = _hub_commits(config, pinned)

    def read_config(name: str, key: str) -> dict[str, Any]:
        return hub.read_config(name, key, commits.get(config.hub_request(name)))

    model_config = config.model.foundry_arguments if config.model.is_mpt else read_config(config.source, hub.MODEL_KEY)
    model_config = {**model_config, **(config.model.config_overrides or {})}
    text = model_config.get("text_config") or model_config
    longest = text.get("max_position_embeddings") or text.get("n_positions") or text.get("max_seq_len")
    if longest and config.max_seq_len > longest and config.is_given("max_seq_len"):
        raise ConfigError(f"max_seq_len: {config.max_seq_len} is more than the model's limit of {longest}.")
    untaught = []
    if config.teacher not in (None, config.source):
        teacher_config = read_config(str(config.teacher), "distill.teacher")
        untaught = check_teacher(config, text, teacher_config.get("text_config") or teacher_config, commits)
    for name in config.reference_models:
        read_config(name, "mixture.reference_models")

    targets = Targets(config, model_config, commits)
    pruning = targets.pruning(chosen, kept_tokens)
    formats, without_gguf = targets.formats(pruning)
    if kept_tokens:
        untaught = [kept_tokens.index(token) for token in untaught if token in kept_tokens]
    if hf_checkpointer.settings_of(config) and (recipe.has_rounds or (pruning and pruning.method.learned)):
        raise ConfigError(
            f"callbacks.{hf_checkpointer.NAME}: remove this callback: this recipe makes its models after it trains."
        )

    domains = []
    if not config.train_loader:
        domains = sources.find_domains(config.data_local, recipe.reads, config.folder, download)
    _check_mixture(config.mixture, [domain.name for domain in domains])
    family = FAMILIES.get(model_config.get("model_type", ""))
    needs_float32 = family is not None and family.needs_float32
    job = Job(
        config=config,
        recipe=recipe,
        world_size=world_size,
        fsdp=fsdp,
        precision="fp32" if config.precision == "auto" and needs_float32 else config.precision,
        pruning=pruning,
        domains=domains,
        tasks=tasks,
        foundry_tasks=foundry_tasks,
        vocabulary=None if config.model.is_mpt else text.get("vocab_size"),
        untaught_tokens=untaught,
        commits=commits,
        unused=unused_keys(config, pruning),
        formats=formats,
        without_gguf=without_gguf,
        kept_tokens=kept_tokens,
        positions=longest,
        seconds=config.seconds,
    )
    _check_offloaded_weights(job)
    if config.answers in ("teacher", "student") and (cause := job.why_not_answers_of(config.answers)):
        raise ConfigError(f"distill.answers: {cause}. Set it to auto.")
    return job


def _hub_commits(config: Config, pinned: Mapping[str, str]) -> dict[str, str]:
    """Return the commit of each hub repository that the run reads."""
    if config.model.revision and (config.model.is_mpt or Path(config.source).exists()):
        raise ConfigError("model.revision: only a model on the hub has revisions. Remove this key.")
    commits: dict[str, str] = {}

    def pin(name: str | None, key: str, file: str = "config.json") -> None:
        if not name or config.hub_request(name) in commits:
            return
        request = config.hub_request(name)
        revision = pinned.get(request) or (config.model.revision if name == config.source else None)
        commit = hub.commit_of(name, key, revision, file)
        if commit is not None:
            commits[request] = commit

    pin(config.source, hub.MODEL_KEY)
    pin(config.teacher, "distill.teacher")
    for name in config.reference_models:
        pin(name, "mixture.reference_models")
    with suppress(ConfigError):  # Not every tokenizer has this file. One that does not load is refused later.
        pin(config.tokenizer.name, "tokenizer.name", "tokenizer_config.json")
    return commits


def _require_libraries(config: Config) -> None:
    for key in ("train_loader", "eval_loader", "eval_gauntlet"):
        if config.is_set(key):
            stack.require("llmfoundry", key)
    if config.model.is_mpt:
        stack.require_mpt("model.name")
    for key, location in (
        ("save_folder", config.folder),
        ("load_path", config.load_path),
        ("data_local", config.data_local),
    ):
        if (location or "").startswith("s3://"):
            stack.require("boto3", key)


def _check_paths(config: Config) -> None:
    if "{" in config.folder:
        raise ConfigError(f"save_folder: {config.save_folder} has a placeholder other than {{run_name}}.")
    is_remote = "://" in config.folder
    folder = Folder(config.folder)
    if not is_remote and files.printable(folder.root) != str(folder.root):  # safetensors could not open its files.
        raise ConfigError(
            f"save_folder: {files.printable(folder.root)} has a name that is not UTF-8. Rename it, or link to it."
        )
    if config.data_local and _same_place(config.data_local, config.folder):
        raise ConfigError("save_folder: this is data_local itself. Choose another folder, such as one inside it.")
    path = config.load_path
    if path and "://" not in path and "{" not in path:
        exists = any(Path(path + suffix).expanduser().exists() for suffix in ("", ".symlink"))
        if not exists and (is_remote or not folder.checkpoints()):  # A run that has begun no longer needs it.
            raise ConfigError(f"load_path: there is no checkpoint {path}.")


def _same_place(first: str, second: str) -> bool:
    if "://" in first or "://" in second:
        return first.rstrip("/") == second.rstrip("/")
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def again(job: Job, config: Config, kept_tokens: list[int] | None = None) -> Job:
    """Check a job under settings or tokens that may change its shapes. It keeps what its run has found out."""
    checked = check(config, job.recipe, job.world_size, job.commits, download=True, kept_tokens=kept_tokens)
    return replace(checked, prompt_answers=job.prompt_answers, seconds=job.seconds, without_towers=job.without_towers)


def with_overrides(job: Job, overrides: Mapping[str, Any]) -> Job:
    """Return the job under other settings that change no shape, given by their dotted keys."""
    config = overridden(job.config, overrides)
    _check_memory(config)
    pruning = replace(job.pruning, settings=config.prune) if job.pruning and config.prune else None
    changed = replace(job, config=config, pruning=pruning, unused=unused_keys(config, pruning))
    _check_offloaded_weights(changed)
    return changed


def _check_offloaded_weights(job: Job) -> None:
    if job.streams_weights and job.built_by_foundry:
        raise ConfigError("memory.offload_weights: it cannot take a model that llm-foundry builds. Set it to false.")


def _check_memory(config: Config) -> None:
    if config.model.load_in_4bit:
        if not config.model.peft_config:
            raise ConfigError("model.load_in_4bit: weights in 4 bits are frozen. Add model.peft_config.r=16.")
        if config.memory.offload_weights:
            raise ConfigError("model.load_in_4bit: it takes the place of memory.offload_weights. Set one to false.")
        stack.require("bitsandbytes", "model.load_in_4bit")
    if config.stores_teacher and (key := config.hides_samples):
        raise ConfigError(f"distill.precompute: with {key}, the samples are not known ahead. Set it to false.")
    if config.model.in_bfloat16 and config.optimizer["name"] != "adam_mini":
        raise ConfigError(
            "model.master_weights_dtype: bfloat16 weights lose small updates unless they are rounded stochastically.\n"
            "Set optimizer.name=adam_mini, which does that."
        )
    if config.precision == "amp_fp16" and (config.memory.offloads or config.model.in_bfloat16):
        raise ConfigError("precision: amp_fp16 must unscale float32 gradients on the device. Use amp_bf16 or fp32.")
    if config.memory.offloads and "optimizer_monitor" in enabled(config.callbacks):
        raise ConfigError("callbacks.optimizer_monitor: it cannot see what memory.offload moves away. Set it to null.")


def _check_foundry_model(config: Config, recipe: Recipe) -> None:
    model = config.model
    if model.is_mpt:
        for key in (
            "pretrained_model_name_or_path",
            "config_overrides",
            "attn_implementation",
            "use_flash_attention_2",
        ):
            if getattr(model, key):
                raise ConfigError(f"model.{key}: mpt_causal_lm is built from its sizes. Remove this key.")
        if not config.tokenizer.name or not model.model_extra:
            raise ConfigError("model.name: mpt_causal_lm needs its sizes, such as model.d_model, and tokenizer.name.")
    if not model.foundry_arguments:
        return
    for feature, is_used in (
        (recipe.name, recipe.needs_pretrained),
        ("distill", config.teacher is not None),
        ("model.peft_config", model.peft_config is not None),
        ("finetune.packing", config.packing is True),
    ):
        if is_used:
            raise ConfigError(f"{feature}: it needs a pretrained hf_causal_lm with no config_overrides.")


def _check_packing(config: Config) -> None:
    if config.packing is True and config.train_loader:
        raise ConfigError("finetune.packing: a train_loader packs by its own dataset.packing_ratio. Set this to false.")


def _check_fsdp(config: Config, fsdp: Resolution) -> None:
    resolved = fsdp.config or {}
    for key, reason in _UNSUPPORTED_FSDP.items():
        is_default_name = key == "sharded_ckpt_prefix_dir" and resolved.get(key) == "ep{epoch}-ba{batch}"
        if key in resolved and not is_default_name:
            raise ConfigError(f"fsdp_config.{key}: remove this key: {reason}.")
    if resolved.get("use_orig_params") is False:
        for key in ("param_groups", "disable_grad"):
            if config.optimizer.get(key):
                raise ConfigError(f"optimizer.{key}: it needs fsdp_config.use_orig_params=true.")
        if config.model.peft_config:
            raise ConfigError("model.peft_config: it needs fsdp_config.use_orig_params=true.")


def _check_keys_together(config: Config) -> None:
    if not config.trains and (config.prune is None or METHODS[config.prune.method].learned):
        raise ConfigError("max_duration: 0ba cuts a model without training it, so it needs a one-shot prune.method.")
    if config.finds_learning_rate and (config.spin or config.dpo):
        raise ConfigError("optimizer.lr: auto goes by the next-token loss, which spin and dpo lack. Give a number.")
    if config.lookup("prune.target.vocab_size") and (config.train_loader or config.eval_loader):
        raise ConfigError(
            "prune.target.vocab_size: llm-foundry's loaders may hold the source's tokens. Use data_local."
        )
    if config.train_loader:
        if config.data_local:
            raise ConfigError("data_local: train_loader takes its place. Set one of them to null.")
        if config.mixture.dynamic or isinstance(config.mixture.proportions, dict):
            raise ConfigError("mixture: it mixes the domains of data_local. With a train_loader, use its streams.")
    if config.distill and config.distill.weight and not config.teacher:
        raise ConfigError("distill.teacher: name the model to distil from, or set distill=null.")
    if config.eval_gauntlet and not config.icl_tasks:
        raise ConfigError("eval_gauntlet: it averages the scores of icl_tasks, and there are none.")
    if config.mixture.dynamic and config.eval_loader:
        raise ConfigError("mixture.dynamic: it needs the held-out loss of each domain, so remove eval_loader.")
    named = config.mixture.reference_losses or config.mixture.reference_models
    if config.mixture.dynamic and not (named or config.prune or config.teacher):
        raise ConfigError(
            "mixture.dynamic: there is no source model to take reference losses from.\n"
            "Set mixture.reference_models, mixture.reference_losses or distill.teacher."
        )


def _check_mixture(mixture: Mixture, domains: list[str]) -> None:
    for key in ("proportions", "reference_losses"):
        given = getattr(mixture, key)
        if isinstance(given, dict):
            for name in given:
                if name not in domains:
                    raise ConfigError(f"mixture.{key}.{name}: the data has no such domain. {suggest(name, domains)}")
            if missing := [name for name in domains if name not in given]:
                raise ConfigError(f"mixture.{key}: give a number for every domain. Missing: {', '.join(missing)}.")
            if not any(given.values()):
                raise ConfigError(f"mixture.{key}: at least one must be above 0.")
    if mixture.reference_losses and mixture.reference_models:
        raise ConfigError("mixture.reference_models: set either this or mixture.reference_losses.")
    if len(mixture.reference_models or ()) == 2:
        raise ConfigError("mixture.reference_models: name one model to measure, or three or more to fit a curve to.")
