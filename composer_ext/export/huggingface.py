"""Write a model as a folder that stock transformers loads, or an adapter as `peft` does, one weight at a time."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from composer_ext import files, stack
from composer_ext.errors import CheckpointError, DivergedError, first_line
from composer_ext.export.model import LazyModel
from composer_ext.stack import configs, tokenizers
from composer_ext.stack.weights import as_in_files
from composer_ext.tensors.finite import is_finite
from composer_ext.tensors.streaming import LazyTensor, write_safetensors, write_weights

_LARGEST_HALF = torch.finfo(torch.float16).max


def write_model(path: Path, model: LazyModel, lay_out: Callable[..., Any] | None = None) -> None:
    """`lay_out` turns its weights into the tensors of the files, if those are not the usual ones."""
    skeleton, weights = model.skeleton, _checked_weights(model)
    setattr(skeleton.config, stack.DTYPE, max(weights.values(), key=lambda weight: weight.nbytes).dtype)
    skeleton.config.architectures = [type(skeleton).__name__]
    with _new_folder(path, model.files) as folder:
        write_weights(folder, lay_out(weights) if lay_out else as_in_files(skeleton, weights))
        if type(skeleton).__module__.startswith(("llmfoundry.", "transformers_modules.")):
            _copy_code(skeleton, folder)
        else:
            configs.write(skeleton.config, folder)


def write_adapter(
    path: Path, origin: str, settings: Any, weights: Mapping[str, LazyTensor], companions: Mapping[str, bytes]
) -> None:
    checked = {name: _refusing_non_finite(origin, name, weight) for name, weight in weights.items()}
    with _new_folder(path, companions) as folder:
        write_safetensors(folder / "adapter_model.safetensors", checked)
        files.write_json(folder / "adapter_config.json", settings)


@contextmanager
def _new_folder(path: Path, companions: Mapping[str, bytes]) -> Iterator[Path]:
    with files.atomic(path) as folder:
        folder.mkdir()
        yield folder
        for name, contents in companions.items():
            (folder / Path(name).name).write_bytes(contents)
        tokenizers.respell_if_from_version_5(folder)


def _checked_weights(model: LazyModel) -> dict[str, LazyTensor]:
    """Return exactly those that the config calls for. A tied one is there once, and is tied again as it loads."""
    expected = model.skeleton.state_dict(keep_vars=True)
    weights, seen = {}, set()
    for name, placeholder in expected.items():
        if placeholder in seen:
            continue
        seen.add(placeholder)
        weight = model.weights.get(name)
        if weight is None or weight.shape != tuple(placeholder.shape):
            raise CheckpointError(f"{model.origin}: its config calls for {name} of shape {list(placeholder.shape)}.")
        is_parameter = isinstance(placeholder, nn.Parameter)  # A buffer may be a mask, with infinities.
        weights[name] = _refusing_non_finite(model.origin, name, weight) if is_parameter else weight
    if extra := sorted(model.weights.keys() - expected.keys()):
        raise CheckpointError(f"{model.origin}: it has weights that its config has no place for, such as {extra[0]}.")
    return weights


def _refusing_non_finite(origin: str, name: str, weight: LazyTensor) -> LazyTensor:
    def produce() -> Tensor:
        tensor = weight.produce()
        if not is_finite(tensor):
            raise DivergedError(f"{origin}: its weight {name} is not finite.")
        if weight.dtype == torch.float16 and tensor.numel() and max(map(abs, tensor.aminmax())) > _LARGEST_HALF:
            raise DivergedError(f"{origin}: its weight {name} is too large for float16. Use bfloat16.")
        return tensor

    return weight._replace(produce=produce)


def _copy_code(skeleton: PreTrainedModel, folder: Path) -> None:
    """transformers does not have this model, so the folder carries its code, for `trust_remote_code`."""
    from transformers.dynamic_module_utils import custom_object_save

    classes = {"AutoConfig": type(skeleton.config), "AutoModelForCausalLM": type(skeleton)}
    auto_map = {}
    for auto_class, our_class in classes.items():
        module_name = our_class.__module__.split(".")[-1]
        auto_map[auto_class] = f"{module_name}.{our_class.__name__}"
    skeleton.config.auto_map = auto_map
    is_mpt = type(skeleton).__module__.startswith("llmfoundry.")
    if is_mpt:
        skeleton.config.init_device = "cpu"
    configs.write(skeleton.config, folder)
    for item in (skeleton.config, skeleton):
        custom_object_save(item, folder)
    if is_mpt:
        from llmfoundry.utils.huggingface_hub_utils import edit_files_for_hf_compatibility

        edit_files_for_hf_compatibility(str(folder))


def problem_of_form(folder: Path) -> str | None:
    """Describe the first file of a model or an adapter that is missing, cut short or unreadable.

    This is for folders that have no checksums. It cannot see changed values.
    """
    file = folder / ("adapter_config.json" if any(folder.glob("adapter_*")) else "config.json")
    try:
        json.loads(file.read_bytes())
        weights = list(folder.glob("*.safetensors")) or [folder / "model.safetensors"]
        for file in sorted(folder.glob("*.json")):
            contents = json.loads(file.read_bytes())
            if file.name.endswith(".index.json"):
                weights = [folder / name for name in set(contents["weight_map"].values())]
        for file in weights:
            with safe_open(file, "pt"):  # It holds the file's size against its header.
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        return f"{file}: {first_line(error)}"
    return None


def copy_model(source: Path, target: Path) -> None:
    """Only weights are linked: people edit the other files, and a link would carry that into the other folder."""
    target.mkdir()
    for file in source.iterdir():
        if file.is_file():
            (files.link_or_copy if file.suffix == ".safetensors" else shutil.copyfile)(file, target / file.name)
