"""What a model does to the outputs of its output layer."""

from typing import Any, NamedTuple

from torch import Tensor


class Transform(NamedTuple):
    """`cap * tanh(scale * x / cap)`, or with no cap `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Transform":
        """Cohere multiplies, Granite divides, and Gemma caps."""
        text = config.get_text_config()
        factor, divisor, cap = (
            value if isinstance(value := getattr(text, key, None), int | float) and value else None
            for key in ("logit_scale", "logits_scaling", "final_logit_softcapping")
        )
        return cls((factor or 1.0) / (divisor or 1.0), cap)

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.cap:
            return (outputs.float() * (self.scale / self.cap)).tanh() * self.cap
        return outputs if self.scale == 1 else outputs.float() * self.scale

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative, from the transform's results."""
        return (logits / self.cap).square_().neg_().add_(1).mul_(self.scale) if self.cap else self.scale


IDENTITY = Transform()
