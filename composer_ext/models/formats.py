"""The formats that a model can be exported in, and what each asks of it. It imports no torch."""

import shlex
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from composer_ext.models import llama_cpp
from composer_ext.models.architecture import Architecture


class Format(NamedTuple):
    name: str
    container: Literal["plain", "gguf", "compressed-tensors"]
    step: int = 1  # Rows that are multiples of it take the fewest bits, and run on the fast kernels.

    @property
    def is_gguf(self) -> bool:
        return self.container == "gguf"

    @property
    def file_name(self) -> str:
        return f"{self.name}.gguf" if self.is_gguf else self.name

    def command(self, path: str, has_chats: bool) -> str:
        """Return one that runs an export."""
        quoted = shlex.quote(path)
        if not self.is_gguf:
            return f"vllm serve {quoted}"
        return f"llama-cli -m {quoted}" if has_chats else f'llama-completion -m {quoted} -n 64 -p "Once upon a time"'


FORMATS = {
    each.name: each
    for each in (
        Format("bf16", "plain"),
        Format("fp16", "plain"),
        Format("q8_0", "gguf", 32),
        Format("q4_0", "gguf", 32),
        Format("q4_k_m", "gguf", 256),
        Format("w4a16", "compressed-tensors", 128),
        Format("fp8", "compressed-tensors", 128),
    )
}
USUAL = "q4_0"
QUANTIZER = "llama-quantize"
INSTALL_LLAMA_CPP = "Install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
# Their projections or experts are no linear layers in their files.
_NOT_LINEAR = ("gpt2", "gpt_oss", "granitemoe")


def problem(format: Format, config: Mapping[str, Any], shape: Any, tokenizer: Mapping[str, Any] | None) -> str | None:
    """Say why a model cannot have this format. It has `config`, and any `shape` that it is cut to."""
    text = config.get("text_config") or config
    kind = text.get("model_type", "mpt")
    if format.container == "compressed-tensors":
        has_stacks = kind in _NOT_LINEAR or (kind == "granitemoehybrid" and text.get("num_local_experts"))
        return f"the weights of {kind} are no linear layers" if has_stacks else None
    if not format.is_gguf:
        return None
    architecture = Architecture.if_known(config) if kind in llama_cpp.ARCHITECTURES else None
    if architecture is None:
        return f"this {kind} model has no GGUF form here"
    return llama_cpp.problem(architecture.resized(shape or architecture.shape), tokenizer)
