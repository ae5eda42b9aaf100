"""What llm-foundry has no public way to do."""

import traceback
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch

TEMPLATE_DATE = "26 Jul 2024"  # Llama 3.1's default.


def model_being_optimized() -> torch.nn.Module:
    """Return the model that llm-foundry is building an optimizer for. It gives the optimizer only bare parameters."""
    for frame, _ in traceback.walk_stack(None):
        model = frame.f_locals.get("model") if frame.f_code.co_name == "build_optimizer" else None
        if isinstance(model, torch.nn.Module):
            return model
    raise TypeError("Outside llm-foundry's build_optimizer, call composer_ext.AdamMini(model, lr=...).")


def pop_parameter_groups(model: torch.nn.Module, arguments: dict[str, Any]) -> Any:
    """Take `disable_grad` and `param_groups` out of an optimizer's arguments, and apply them as llm-foundry does."""
    from llmfoundry.utils.builders import _extract_param_groups

    return _extract_param_groups(model, arguments)


def undated_templates() -> AbstractContextManager[Any]:
    """llm-foundry gives chat templates today's date, so a run that is resumed tomorrow would get other tokens."""
    return patch("llmfoundry.data.finetuning.tasks.get_date_string", lambda: TEMPLATE_DATE)
