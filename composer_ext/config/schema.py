"""Every key of a recipe, with its type and default. docs/config.md describes them."""

import math
import os
import re
import string
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from composer_ext.machine import parse_size
from composer_ext.models.family import AXES
from composer_ext.models.formats import FORMATS
from composer_ext.pruning.methods import METHODS

_SECONDS_IN = {"s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86400}
# Where one of these is `auto` or left out, `loading/sizing.py` may choose it. Its default stands in until then.
SIZED_KEYS = ("max_seq_len", "global_train_batch_size", "distill.weight")


def _time(*units: str, bare: str | None = None, auto: bool = False, is_whole_run: bool = False) -> BeforeValidator:
    """The whole run may last for no time, or for a fraction of an hour."""

    def check(value: Any) -> str:
        if type(value) is int and bare:
            return f"{value}{bare}"
        text = str(value).strip().lower().replace(" ", "").replace("_", "")
        if auto and text == "auto":
            return text
        match = re.fullmatch(r"(\d*\.?\d+(?:e\d+)?)([a-z]+)", text)
        if match and match[2] in units:
            number, unit = float(match[1]), match[2]
            if is_whole_run and number == 0:
                return "0ba"
            if (unit == "dur" and 0 < number <= 1) or (is_whole_run and unit in _SECONDS_IN and number < math.inf):
                return text
            if unit != "dur" and number > 0 and number.is_integer():
                return f"{int(number)}{unit}"
        raise ValueError(
            f"it needs a positive amount and a unit ({', '.join(units)}), such as 100ba for 100 batches"
            + ", or auto" * auto
        )

    return BeforeValidator(check)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _unquoted(value: Any) -> Any:
    """Read "1e-4" as a number, and None as null, where no type says what a value is."""
    if value == "None":
        return None
    if isinstance(value, dict):
        return {key: _unquoted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_unquoted(inner) for inner in value]
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d*\.\d+(e-?\d+)?|\d+e-\d+", value) else value


def _with_auto_in_lower_case(optimizer: dict[str, Any]) -> dict[str, Any]:
    return {**optimizer, "lr": "auto"} if str(optimizer.get("lr")).lower() == "auto" else optimizer


def _switched(components: Any) -> Any:
    """Read None and false as leaving a component out, and true as adding it."""
    if not isinstance(components, dict):
        return components
    result = dict(components)
    for name, arguments in components.items():
        if arguments is True:
            result[name] = {}
        elif arguments in ("None", False):
            result[name] = None
    return result


def _formats(names: Any) -> Any:
    if isinstance(names, list | str) and names != "auto":
        names = [str(name).strip().lower() for name in (names.split(",") if isinstance(names, str) else names)]
        if unknown := [name for name in names if name not in FORMATS]:
            raise ValueError(f"{unknown[0]} is none of {', '.join(FORMATS)}")
    return names or []


def _as_options(options: Any) -> Any:
    return {} if options is True else options


def _budget(size: Any) -> int | str:
    return "auto" if str(size).lower() == "auto" else parse_size(size)


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
# A folder, or a name on the hub.
ModelName = Annotated[Text, AfterValidator(os.path.expanduser)]
Duration = Annotated[str, _time("ba", "ep", "sp", "tok", *_SECONDS_IN, auto=True, is_whole_run=True)]
SaveInterval = Annotated[str, _time("ba", "ep", "sp", "tok", "dur", "sec", bare="ep", auto=True)]
Interval = Annotated[str, _time("ba", "ep", "sp", "tok", "dur", "sec", bare="ep")]
Components = Annotated[dict[str, dict[str, Any] | None], BeforeValidator(_switched)]
if TYPE_CHECKING:
    MethodName = str
    AxisName = str
    FormatName = str
else:
    MethodName = Literal[tuple(METHODS)]
    AxisName = Literal[AXES]
    FormatName = Literal[tuple(FORMATS)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False)


class Adapters(Section):
    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    bias: Literal["none"] = "none"
    r: Count = 16
    lora_alpha: PositiveFloat = 32
    lora_dropout: Share = 0.0
    use_rslora: bool = False
    target_modules: Text | list[Text] = "all-linear"


class Model(Section):
    model_config = ConfigDict(extra="allow")  # MPT's sizes. `checks` refuses them for any other model.

    pretrained_model_name_or_path: ModelName | None = None
    revision: Text | None = None
    name: Literal["hf_causal_lm", "mpt_causal_lm"] = "hf_causal_lm"
    pretrained: bool = True
    config_overrides: dict[str, Any] | None = None
    init_device: Literal["cpu", "meta", "mixed"] | None = None
    use_auth_token: bool = True
    trust_remote_code: bool = False
    attn_implementation: Literal["sdpa", "eager", "flash_attention_2"] | None = None
    use_flash_attention_2: bool = False
    master_weights_dtype: Literal["fp32", "float32", "bf16", "bfloat16"] = "fp32"
    peft_config: Adapters | None = None
    load_in_4bit: bool = False

    @property
    def is_mpt(self) -> bool:
        return self.name == "mpt_causal_lm"

    @property
    def foundry_arguments(self) -> dict[str, Any]:
        """The arguments, as llm-foundry takes them, of a model that is built or altered. Empty for any other."""
        if self.is_mpt:
            return dict(self.model_extra or {})
        if self.pretrained and not self.config_overrides:
            return {}
        own = {"pretrained_model_name_or_path", "pretrained", "config_overrides"}
        return {**self.model_dump(include=own), **self.loading_options}

    @property
    def in_bfloat16(self) -> bool:
        return self.master_weights_dtype in ("bf16", "bfloat16")

    @property
    def adapters(self) -> dict[str, Any] | None:
        return self.peft_config.model_dump() if self.peft_config else None

    @property
    def loading_options(self) -> dict[str, Any]:
        attention = "flash_attention_2" if self.use_flash_attention_2 else self.attn_implementation
        return {"trust_remote_code": self.trust_remote_code, "attn_implementation": attention}


class Tokenizer(Section):
    name: ModelName | None = None
    kwargs: dict[str, Any] = {}


class Target(Section):
    hidden_size: Count | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    num_key_value_heads: Count | None = None
    intermediate_size: Count | None = None
    num_experts: Count | None = None
    parameters: Literal["auto"] | Text | None = None
    size: Annotated[int, BeforeValidator(partial(parse_size, of_a_file=True))] | None = None
    vocab_size: Count | Literal["auto"] | None = None


class Search(Section):
    keep: Annotated[list[AxisName], BeforeValidator(_listed)] = []
    multiple_of: Count | None = None


class Shear(Section):
    lr: PositiveFloat = 1.0
    warmup: Share = 0.2
    start: Literal["activation", "published"] = "activation"


class Prune(Section):
    method: MethodName = "activation"
    target: Target = Target()
    search: Search = Search()
    calibration_sequences: Count | Literal["auto"] = "auto"
    refit: bool = True
    shear: Shear = Shear()

    @property
    def wanted(self) -> dict[str, Any]:
        """The target's keys that have a value. `parameters: auto` gives way to any size."""
        wanted = self.target.model_dump(exclude_none=True)
        if wanted.get("parameters") != "auto":
            return wanted
        del wanted["parameters"]
        return wanted or {"parameters": "68%"}


class Distill(Section):
    teacher: ModelName | None = None
    weight: Share = 1.0
    hidden_weight: NonNegativeFloat = 0.0
    temperature: PositiveFloat = 1.0
    precompute: bool = False
    answers: Literal["auto", "data", "teacher", "student"] = "auto"


class Mixture(Section):
    proportions: Literal["size", "equal"] | dict[Text, NonNegativeFloat] = "size"
    dynamic: bool = False
    reference_losses: dict[Text, PositiveFloat] | None = None
    reference_models: list[ModelName] | None = None
    eta: NonNegativeFloat = 1.0
    floor: Share = 0.2
    cap: Annotated[float, Field(ge=1)] = 3.0


class Finetune(Section):
    packing: bool | Literal["auto"] = "auto"


class Dpo(Section):
    beta: PositiveFloat = 0.1
    loss: Literal["sigmoid", "hinge"] = "sigmoid"
    supervised_weight: NonNegativeFloat = 0.0


class Spin(Dpo):
    rounds: Count = 3
    prompts: Count | None = None
    mix_previous: bool = False
    max_new_tokens: Count = 256
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    generation_batch_size: Count = 8


class Export(Section):
    formats: Annotated[Literal["auto"] | list[FormatName], BeforeValidator(_formats)] = []


class Memory(Section):
    budget: Annotated[int | str, BeforeValidator(_budget)] | None = None
    offload: Annotated[Literal["none", "cpu", "disk"], BeforeValidator(lambda place: place or "none")] = "none"
    offload_weights: bool = False
    offload_folder: Text | None = None
    activation_checkpointing: bool = False
    background_save: bool | None = None

    @property
    def budget_bytes(self) -> int | None:
        """The budget, if it is a size."""
        return self.budget if isinstance(self.budget, int) else None

    @property
    def offloads(self) -> bool:
        """Gradients and optimizer state go where the weights do. If `offload` names no place, the plan chooses one."""
        return self.offload != "none" or self.offload_weights

    @property
    def saves_in_background(self) -> bool:
        """That takes a copy of the whole state, so a run that is short of memory does without unless it asks."""
        lean = self.offloads or self.activation_checkpointing
        return not lean if self.background_save is None else self.background_save


class Config(Section):
    model: Model
    tokenizer: Tokenizer = Tokenizer()
    prune: Prune | None = None
    distill: Distill | None = None
    finetune: Finetune | None = None
    spin: Spin | None = None
    dpo: Dpo | None = None
    memory: Memory = Memory()
    export: Export = Export()

    data_local: Text | None = None
    mixture: Mixture = Mixture()
    train_loader: dict[str, Any] | None = None
    eval_loader: dict[str, Any] | list[dict[str, Any]] | None = None
    max_seq_len: Annotated[Count, Field(ge=2)] = 256

    max_duration: Duration
    train_subset_num_batches: Count | Literal[-1] = -1
    global_train_batch_size: Count = 4
    device_train_microbatch_size: Count | Literal["auto"] = "auto"
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 17
    optimizer: Annotated[dict[str, Any], BeforeValidator(_unquoted), AfterValidator(_with_auto_in_lower_case)]
    scheduler: Annotated[dict[str, Any] | None, BeforeValidator(_unquoted)] = None
    algorithms: Annotated[Components, BeforeValidator(_unquoted)] = {}
    callbacks: Components = {}
    loggers: Components = {}
    fsdp_config: dict[str, Any] | None = None
    compile_config: Annotated[dict[str, Any] | Literal["auto", False], BeforeValidator(_as_options)] = "auto"
    max_split_size_mb: Count | None = None
    expandable_segments: bool = False
    dist_timeout: PositiveFloat = 600.0

    eval_interval: Interval = "1dur"
    eval_first: bool = True
    eval_sequences: Count = 8
    eval_answers: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)] = 200
    eval_prompts: Annotated[list[Text], BeforeValidator(_listed)] = []
    eval_subset_num_batches: Count | Literal[-1] = -1
    device_eval_batch_size: Count = 4
    icl_tasks: list[dict[str, Any]] | None = None
    eval_gauntlet: dict[str, Any] | None = None
    icl_seq_len: Count | None = None
    icl_subset_num_batches: Count | None = None

    run_name: Text = "run"
    save_folder: Text = "runs/{run_name}"
    save_interval: SaveInterval = "1000ba"
    save_num_checkpoints_to_keep: Count | Literal[-1] = -1
    save_overwrite: bool = False  # Accepted for llm-foundry's sake. Nothing is overwritten either way.
    autoresume: bool = True
    load_path: Text | None = None
    load_weights_only: bool = False
    load_strict_model_weights: bool = True
    load_ignore_keys: list[str] | None = None

    progress_bar: bool = True
    log_to_console: bool = True
    console_log_interval: Interval | None = None
    log_config: bool = True
    python_log_level: Literal["debug", "info", "warning", "error"] | None = None
    variables: dict[str, Any] = {}

    @property
    def source(self) -> str:
        """The model's hub name or folder. MPT has none."""
        return self.model.pretrained_model_name_or_path or ""

    @property
    def reference_models(self) -> list[str]:
        """Those of `mixture.reference_models` that the run uses."""
        return (self.mixture.reference_models or []) if self.mixture.dynamic else []

    @property
    def teacher(self) -> str | None:
        """The model to distil from. When pruning it is the source, unless another is named."""
        if self.distill is None or self.distill.weight == 0:
            return None
        return self.distill.teacher or (self.source if self.prune else None)

    @property
    def open_keys(self) -> list[str]:
        """Those of `SIZED_KEYS` that the run chooses. It chooses `distill.weight` only for a recovery."""
        keys = [key for key in SIZED_KEYS if not self.is_given(key)]
        return [key for key in keys if key != "distill.weight" or (self.prune and self.distill)]

    @property
    def stores_teacher(self) -> bool:
        return self.teacher is not None and self.distill is not None and self.distill.precompute

    @property
    def answers(self) -> str:
        """Whose answers to chats the run trains on."""
        return self.distill.answers if self.distill and self.teacher else "data"

    @property
    def hides_samples(self) -> str | None:
        """The key, if any, under which the samples to come are not known ahead."""
        keys = {
            "train_loader": self.train_loader,
            "mixture.dynamic": self.mixture.dynamic,
            "load_path": self.load_path and not self.load_weights_only,
        }
        return next((key for key, is_used in keys.items() if is_used), None)

    @property
    def offloads_frozen(self) -> bool:
        """Whether models that only run forward stay in their files. Beside a 4-bit model, a whole one has no room."""
        return self.memory.offload_weights or self.model.load_in_4bit

    @property
    def trains(self) -> bool:
        return self.max_duration != "0ba"

    @property
    def seconds(self) -> float | None:
        """Those of `max_duration`, if it is a time."""
        amount = self.max_duration.rstrip(string.ascii_lowercase)
        unit = self.max_duration.removeprefix(amount)
        return float(amount) * _SECONDS_IN[unit] if unit in _SECONDS_IN else None

    @property
    def finds_learning_rate(self) -> bool:
        return self.optimizer.get("lr") == "auto"

    @property
    def packing(self) -> bool | Literal["auto"]:
        return self.finetune.packing if self.finetune else "auto"

    @property
    def hidden_weight(self) -> float:
        return self.distill.hidden_weight if self.distill and self.teacher else 0.0

    @property
    def folder(self) -> str:
        return self.save_folder.replace("{run_name}", self.run_name)

    def hub_request(self, name: str) -> str:
        """Return how a model or tokenizer is asked for: by its name, with `model.revision` if that applies to it."""
        return f"{name}@{self.model.revision}" if self.model.revision and name == self.source else name

    def lookup(self, key: str) -> Any:
        """Return the value of a dotted key, or None if its section is absent."""
        value: Any = self
        for name in key.split("."):
            value = None if value is None else getattr(value, name)
        return value

    def is_set(self, key: str) -> bool:
        """Whether a dotted key has a value that is neither its default nor empty."""
        path, _, name = key.rpartition(".")
        section = self.lookup(path) if path else self
        if section is None:
            return False
        return getattr(section, name) not in (type(section).model_fields[name].default, [], {})

    def is_given(self, key: str) -> bool:
        """Whether the recipe or an override has a dotted key, even with its default value."""
        path, _, name = key.rpartition(".")
        section = self.lookup(path) if path else self
        return section is not None and name in section.model_fields_set
