"""Read a model's config.json, and find its family, its architecture and its weight table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.families import FAMILIES, describe_families
from model_bridges.families.common import HEAD_PARAMETER, Family
from model_bridges.hf import fp8_weights
from model_bridges.hf.config_keys import check_keys
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.tensor_files import read_json
from model_bridges.mapping import Rule


@dataclass(frozen=True)
class HFModelConfig:
    """A model as its config.json describes it, without weights."""

    config: Any
    """The transformers config. It describes an FP8 model as it is once it has been dequantized."""
    family: Family
    architecture: Architecture
    fp8_block: fp8_weights.Block | None
    """The size of the blocks that share a scale, if the weights are stored in FP8."""

    @classmethod
    def read(cls, folder: Path) -> "HFModelConfig":
        """Read the config.json in `folder`. Raise a `UserError` if the model is not supported."""
        path = folder / "config.json"
        values = read_json(path)
        model_type = str(values.pop("model_type", None))
        if model_type not in FAMILIES:
            raise UserError(f"{path}: model_type `{model_type}` is not supported. Supported: {describe_families()}.")
        fp8_block = fp8_weights.block_of(values, path)
        values = fp8_weights.dequantized_config(values)
        family = FAMILIES[model_type]
        check_keys(path, values, defaults=AutoConfig.for_model(model_type).to_dict(), family_keys=family.config_keys)
        try:
            config = AutoConfig.for_model(model_type, **values)
            return cls(config, family, family.translate(config), fp8_block)
        except Exception as error:
            one_line = " ".join(str(error).split())
            raise UserError(f"{path}: {one_line}.") from None

    @property
    def is_classifier(self) -> bool:
        """Whether the model is a sequence classifier, such as a reward model. That has no language-model head."""
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    def classifier_class(self, default: str | None = None) -> str:
        """Return the name of the model's sequence classifier in transformers.

        If transformers has none, return `default`, or without one raise a `UserError`.
        """
        from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as NAMES

        model_type = self.config.model_type
        if model_type not in NAMES:
            if default:
                return default
            supported = ", ".join(name for name in FAMILIES if name in NAMES)
            raise UserError(
                f"transformers has no sequence classifier for the model_type `{model_type}`, so nothing could load "
                f"one. Set model.path to a model of one of these types: {supported}."
            )
        return NAMES[model_type]

    def table(self, names: Collection[str] = (), encoder: bool = False, mtp: bool = False) -> list[Rule]:
        """Return the weight table, with the vision encoder and the MTP layer if they are asked for and exist.

        `names` are the checkpoint's tensor names, from which the family tells their prefix.
        """
        model = self.architecture
        rules = list(self.family.table(model, names))
        if self.is_classifier:
            rules = without_lm_head(rules)
        if encoder:
            rules += self.encoder_table()
        if mtp:
            rules += self.mtp_table()
        return rules

    def encoder_table(self) -> list[Rule]:
        """Return the vision encoder's rules, or none if the model has no encoder."""
        shape = self.architecture.vision
        return self.family.encoder.table(shape) if self.family.encoder and shape else []

    def mtp_table(self) -> list[Rule]:
        """Return the MTP layer's rules, or none if the family has no such layer."""
        return self.family.mtp_table(self.architecture) if self.family.mtp_table else []

    def is_encoder(self, name: str) -> bool:
        """Return whether a Hugging Face tensor belongs to the vision encoder."""
        return self.family.encoder is not None and name.startswith(self.family.encoder.prefix)

    def image_format(self, folder: Path) -> ImageFormat:
        """Read the image processor's settings from `folder`. The model must have a vision encoder."""
        assert self.architecture.vision
        return ImageFormat.read(folder, self.architecture.vision)


def read_config(folder: Path) -> dict[str, Any]:
    """Return the content of a model's config.json as the trainer and the engines run it, which is dequantized."""
    return fp8_weights.dequantized_config(read_json(folder / "config.json"))


def without_lm_head(rules: Sequence[Rule]) -> list[Rule]:
    return [rule for rule in rules if rule.parameter != HEAD_PARAMETER]
