"""moec among transformers' quantisers: the one way to change a model between its making and its loading."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moec.errors import SpecError
from moec.integrations.transformers.internals import NAME as OWN_METHOD


class Preparation(QuantizationConfigMixin):
    """Has `from_pretrained` call `prepare` on the model, while that is on the meta device."""

    def __init__(self, prepare: Callable[[nn.Module], None] | None = None, **_: Any) -> None:
        if prepare is None:  # made from a saved config
            raise SpecError("moec packed this model's experts, so load it with moec.from_pretrained")
        self.quant_method, self.prepare = OWN_METHOD, lambda model: prepare(model)  # a copy shares a function

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class _Quantizer(HfQuantizer):
    is_trainable = True

    def preprocess_model(self, model: nn.Module, *_: Any, **__: Any) -> None:
        self.quantization_config.prepare(model)

    def postprocess_model(self, model: nn.Module, **_: Any) -> None:
        self.remove_quantization_config(model)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True


def register() -> None:
    AUTO_QUANTIZATION_CONFIG_MAPPING[OWN_METHOD], AUTO_QUANTIZER_MAPPING[OWN_METHOD] = Preparation, _Quantizer
