"""What llm-foundry has no public way to do."""

import traceback

import torch


def model_being_optimized() -> torch.nn.Module:
    """Return the model that llm-foundry is building an optimizer for. It gives the optimizer only bare parameters."""
    for frame, _ in traceback.walk_stack(None):
        model = frame.f_locals.get("model") if frame.f_code.co_name == "build_optimizer" else None
        if isinstance(model, torch.nn.Module):
            return model
    raise TypeError("Outside llm-foundry's build_optimizer, call composer_ext.AdamMini(model, lr=...).")
