"""The bits in which a format holds each weight of a model, and so the bytes of its export."""

import json
import re
from collections.abc import Mapping
from typing import Any

from composer_ext.models import roles, wrappers
from composer_ext.models.formats import Format
from composer_ext.tensors import grids
from composer_ext.tensors.grids import Grid

_GROUPS = (128, 64, 32)  # Those that vLLM's fast kernel takes.
_BESIDES = 48 << 10  # Settings, a chat template, a model card and checksums.
_FOR_EACH_TENSOR = 400  # Bytes of a header, for a weight and its scales.


def grids_of(model: Any, format: Format, small_tables: bool = False) -> dict[str, Grid]:
    """Return the grid of each weight that we round, by name. Its rows must hold whole blocks.

    In `q4_0`, the output layer has 8 bits unless `small_tables`, and so does an embedding that is tied to it.
    """
    found = {name: (role, model.get_parameter(name).shape[-1]) for name, role in roles.of(model).items()}
    if format.name == "fp8":
        return {name: grids.FP8 for name, (role, _) in found.items() if role == "matrix"}
    fitting = {name: (role, width) for name, (role, width) in found.items() if width % 32 == 0}
    if format.name == "w4a16":
        widths = {name: width for name, (role, width) in fitting.items() if role == "matrix"}
        group = next(group for group in _GROUPS if all(width % group == 0 for width in widths.values()))
        return dict.fromkeys(widths, grids.int4(group))
    if format.name == "q4_0":
        return {
            name: grids.Q8_0 if role == "head" and not small_tables else grids.Q4_0
            for name, (role, _) in fitting.items()
        }
    return dict.fromkeys(fitting, grids.Q8_0) if format.name == "q8_0" else {}


def bits_of(model: Any, format: Format, small_tables: bool = False) -> dict[str, float]:
    """Return the bits of each weight that the export holds, by name."""
    towers = wrappers.tower_weights(model) if format.is_gguf else {}
    bits = {name: 32.0 if format.is_gguf else 16.0 for name, _ in model.named_parameters() if name not in towers}
    for name, role in roles.of(model).items():
        bits[name] = _mixed_bits(model, name, role) if format.name == "q4_k_m" else 16
    for name, grid in grids_of(model, format, small_tables).items():
        bits[name] = (4 if grid.is_coarse else 8) + 16 / (grid.block or model.get_parameter(name).shape[-1])
    return bits


def _mixed_bits(model: Any, name: str, role: roles.Role) -> float:
    """What `llama-quantize` takes at most: more for the head, and for some layers' values and output projections."""
    config, width = model.config.get_text_config(), model.get_parameter(name).shape[-1]
    depth, number = config.num_hidden_layers, int((re.findall(r"\.(\d+)\.", name) or [0])[0])
    is_favoured = number < depth // 8 or number >= 7 * depth // 8 or (number - depth // 8) % 3 == 2
    is_touchy = re.search(r"v_proj|qkv|down_proj|\.w2\.|output_linear", name)
    has_8_experts = 8 in (getattr(config, key, None) for key in ("num_local_experts", "num_experts"))
    if width % 32:
        return 16
    if has_8_experts and re.search(r"[kvo]_proj", name):
        return 8.5
    if role == "head" or (is_touchy and (is_favoured or depth == 80)):
        return 8.5 if width % 256 else 6.5625
    return 5.5 if width % 256 else 4.5


def bytes_besides_weights(format: Format, tensors: int, tokenizer: Mapping[str, Any] | None, rows: int) -> int:
    """At most. `tokenizer` is the contents of tokenizer.json, and `rows` those of the embedding."""
    fixed = _BESIDES + _FOR_EACH_TENSOR * tensors
    if tokenizer is None:
        return fixed + 100 * rows
    words = tokenizer["model"]["vocab"]
    texts = sum(len(str(word).encode()) for word in words)
    merges = [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"].get("merges", ())]
    added = len(json.dumps(tokenizer.get("added_tokens", []), indent=2))
    if format.is_gguf:  # Each text has its length before it. A token has a type, and perhaps a score.
        unused = rows - len(words)
        return fixed + texts + 16 * len(words) + 30 * unused + added + sum(len(each.encode()) + 8 for each in merges)
    # tokenizer.json is spread over lines, and other files repeat it.
    return fixed + 3 * added + 2 * texts + 32 * len(words) + sum(2 * len(each.encode()) + 42 for each in merges)
