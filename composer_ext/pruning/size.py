"""`prune.target.size`: the bytes of an export, for any shape that a source is cut to."""

from collections.abc import Mapping
from typing import Any

from composer_ext.models import precisions, roles, survey
from composer_ext.models.architecture import Architecture
from composer_ext.models.formats import Format


class ExportSize:
    """It errs on the large side, since each weight that goes is taken to have had the fewest bits."""

    def __init__(
        self, config: Mapping[str, Any], format: Format, tokenizer: Mapping[str, Any] | None, small_tables: bool
    ) -> None:
        model = survey.model_of(config)
        self.source = Architecture.of(config)
        bits, role_of = precisions.bits_of(model, format, small_tables), roles.of(model)
        counts = {name: model.get_parameter(name).numel() for name in bits}
        tensors = sum(2 * len(weight) if weight.ndim == 3 else 1 for weight in model.parameters())
        besides = precisions.bytes_besides_weights(format, tensors, tokenizer, len(model.get_input_embeddings().weight))
        self._whole = besides + sum(counts[name] * bits[name] for name in bits) / 8
        tables = [name for name, role in role_of.items() if role != "matrix"]
        self._in_tables = sum(counts[name] for name in tables)
        self._of_tables = sum(counts[name] * bits[name] for name in tables) / 8
        self._of_a_weight = min((bits[name] for name, role in role_of.items() if role == "matrix"), default=16) / 8

    def __call__(self, cut: Architecture) -> int:
        narrowing = 1 - cut.shape.hidden_size / self.source.shape.hidden_size
        from_layers = self.source.parameters - cut.parameters - narrowing * self._in_tables
        return round(self._whole - narrowing * self._of_tables - from_layers * self._of_a_weight)
