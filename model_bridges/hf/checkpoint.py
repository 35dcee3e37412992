"""`HFCheckpoint`, a Hugging Face model whose tensors have been checked against its family's weight table."""

import copy
import itertools
import json
import math
import re
import shutil
import zlib
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.families.common import HEAD
from model_bridges.hf import fp8_weights, hub
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.model_config import HFModelConfig, read_config, without_lm_head
from model_bridges.hf.separate_experts import FusedExpertTensors
from model_bridges.hf.tensor_files import FLOAT_DTYPES, ChangedTensors, Tensors, write_safetensors
from model_bridges.mapping import MTP_PREFIX, Rule, is_added_head, is_mtp, source_shapes

ADAPTER_CONFIG = "adapter_config.json"
NOT_ASSETS = ("*.safetensors*", *hub.OTHER_WEIGHTS, ADAPTER_CONFIG, ".*", "*_results.json", "trainer_state.json")
"""Files that are not copied with a model: weights, an adapter, hidden files, and records of earlier training."""
FINGERPRINT_TENSORS = 32
"""The most matrices that a fingerprint reads."""
_MISPLACED_PREFIX = re.compile(r"language_model\.(language_model|visual)\.")
"""Matches a name with one `language_model.` too many, such as `model.language_model.visual.pos_embed.weight`."""


class HFCheckpoint:
    """A model on disk, whose tensor names and shapes have been checked. No weights are loaded yet.

    `folder` holds the config and the tokenizer, and `stored` reads the tensors as the files have them, except that
    FP8 is dequantized. The weight table covers only the language model, so that a run on text pays for nothing else.
    `with_parts` gives a larger one.
    """

    def __init__(self, folder: Path, stored: Tensors) -> None:
        self.folder = folder
        self.origin = stored
        """The files or the checkpoint that were opened. Unlike `stored`, it never gains or loses a head's tensors."""
        model_config = HFModelConfig.read(folder)
        self.is_dequantized = model_config.fp8_block is not None
        """Whether the files hold FP8. Checkpoints and exports then hold bf16."""
        if model_config.fp8_block:
            stored = fp8_weights.DequantizedTensors(stored, model_config.fp8_block, folder)
        self.stored = stored
        self.config = model_config.config
        self.architecture = model_config.architecture
        self._model_config = model_config
        self._family = model_config.family
        self.has_lm_head = not model_config.is_classifier
        self._check_prefixes()

        self._language_rules = model_config.table(stored.specs)
        self.table = self._language_rules
        self.shapes = source_shapes(self.table)
        """The shapes of the tensors that the model is built from."""
        self._language_names = list(self.shapes)
        self.tensors = FusedExpertTensors(stored, self.shapes)
        """Reads the tensors as the weight table expects them, with each layer's experts fused."""
        self.aliases: dict[str, str] = {}
        """Maps a duplicate tensor to its original. Some tied checkpoints store the embedding again as the head."""
        if self.architecture.tied and HEAD in self.tensors.specs:
            embedding = self.table[0].sources[0]
            self.aliases[HEAD] = embedding.name
        self.passed_through = [
            name for name in self.tensors.specs if name not in self.shapes and name not in self.aliases
        ]
        """The stored tensors that are not part of the language model."""

        self.images: ImageFormat | None = None
        """The format of the images that the vision encoder takes, if `table` has the encoder."""
        self.encoder_rules: list[Rule] = []
        """The vision encoder's part of `table`. It is empty without the encoder."""
        self.head_rules: dict[str, list[Rule]] = {}
        """Each head's part of `table`, by the head's name. The language-model head is not among them."""
        self.replaced_assets: dict[str, str] = {}
        """Contents that replace files of the folder in checkpoints and exports, by file name."""
        if self.is_dequantized:
            self.replaced_assets["config.json"] = _as_json(read_config(folder))
        self.chat_template: str | None = None
        """A chat template that replaces the folder's in checkpoints and exports."""

        self._check_shapes()
        self._check_passed_through()
        self._check_aliases()

    def with_parts(self, *, vision: bool = False, mtp: bool = False) -> "HFCheckpoint":
        """Return a copy whose weight table has the language model and these parts, after checking their tensors.

        The parts' tensors stay in `passed_through`, which is how a checkpoint keeps them while they are frozen.
        """
        model = copy.copy(self)
        model.images = self.image_format("The run has images") if vision else None
        model.encoder_rules = self._model_config.encoder_table() if vision else []
        model.head_rules = {}
        model._rebuild_table()
        return model.with_mtp("The run needs the MTP layer") if mtp else model

    def with_mtp(self, reason: str) -> "HFCheckpoint":
        """Return a copy whose weight table has the MTP layer too. `reason` is as for `require_mtp`."""
        self.require_mtp(reason)
        return self.with_head("mtp", self._model_config.mtp_table())

    def with_head(
        self, name: str, rules: Sequence[Rule], initial: Mapping[str, torch.Tensor] | None = None
    ) -> "HFCheckpoint":
        """Return a copy whose weight table has a head too. `rules` name the parameters within the head's module.

        `initial` has the first values of tensors that the model may not store yet. Their names must start with one of
        `ADDED_HEAD_PREFIXES`, so that a checkpoint which has them opens without the head too.
        """
        model = copy.copy(self)
        missing = {key: values for key, values in (initial or {}).items() if key not in self.stored.specs}
        if missing:
            assert all(map(is_added_head, missing))
            model.stored = ChangedTensors(self.stored, missing)
            model.passed_through = [*self.passed_through, *missing]
        model.head_rules = self.head_rules | {name: [rule.under(f"heads.{name}.", "") for rule in rules]}
        model._rebuild_table()
        return model

    def as_classifier(self, pad_token: int | None) -> "HFCheckpoint":
        """Return a copy that is saved as a sequence classifier with one label. `with_head` must add its head.

        It has neither the language-model head nor the MTP layer, which predicts through that head.
        """
        model = copy.copy(self)
        dropped = {name for name in self.stored.specs if name == HEAD or is_mtp(name)}
        model.has_lm_head = False
        model.stored = ChangedTensors(self.stored, {}, dropped)
        model.passed_through = [name for name in self.passed_through if name not in dropped]
        model.aliases = {}
        model._language_rules = without_lm_head(self._language_rules)
        model._language_names = list(source_shapes(model._language_rules))
        model._rebuild_table()

        values = read_config(self.folder)
        # A critic may be of a family for which transformers has no classifier, since only we load it again.
        values["architectures"] = [self._model_config.classifier_class(default="GenericForSequenceClassification")]
        if self.has_lm_head:
            values.pop("num_labels", None)
            values |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        (values.get("text_config") or values)["pad_token_id"] = pad_token
        model.replaced_assets = self.replaced_assets | {"config.json": _as_json(values)}
        return model

    def image_format(self, reason: str) -> ImageFormat:
        """Return the format of the images that the model takes, or raise a `UserError` if it takes none.

        `reason` starts the error's message, as in "model.train_vision is set".
        """
        problem = self.vision_problem()
        if problem:
            raise UserError(
                f"{reason}, but {self.folder} {problem}. Use a vision-language model, such as a Qwen3.5 release."
            )
        return self._model_config.image_format(self.folder)

    def require_mtp(self, reason: str) -> None:
        """Raise a `UserError` that starts with `reason`, unless the model has a usable MTP layer."""
        problem = self.mtp_problem()
        if problem:
            raise UserError(f"{reason}, but {self.folder} {problem}")

    def mtp_problem(self) -> str | None:
        """Return why the model has no usable MTP layer, as the rest of a sentence about the model, or None."""
        mtp_names = [name for name in self.stored.specs if is_mtp(name)]
        if self._family.mtp_table is None or not mtp_names:
            return (
                "has no MTP layer (`mtp.*` tensors). The releases of Qwen3.5 and Qwen3-Next have one, and "
                "transformers drops it when it saves a model."
            )
        if any(name.startswith(f"{MTP_PREFIX}layers.1.") for name in mtp_names):
            return "has several MTP layers. Only one is supported."
        return None

    def vision_problem(self) -> str | None:
        """Return why the model cannot take images, as the rest of a sentence about the model, or None."""
        model = self.architecture
        vision = model.vision
        if vision is None or not any(self._model_config.is_encoder(name) for name in self.stored.specs):
            return "has no vision encoder"
        if vision.activation != "gelu_pytorch_tanh":
            return f"has a vision encoder with the activation {vision.activation}, which is not supported"
        if vision.output != model.hidden or vision.placeholder >= model.vocab:
            return "has an out_hidden_size or an image_token_id that does not fit its language model"
        return None

    def fingerprint(self, names: Collection[str] | None = None) -> str:
        """Return a checksum of these tensors, by default of the language model's.

        It reads one row from each of a few matrices. So it is quick, and the same wherever and however they are stored.
        """
        names = names or self._language_names
        matrices = sorted(name for name in names if len(self.shapes[name]) == 2)
        stride = math.ceil(len(matrices) / FINGERPRINT_TENSORS)
        checksum = 0
        for name in matrices[::stride]:
            columns = self.shapes[name][1]
            first_row = self.tensors.read(name, (range(1), range(columns)))
            checksum = zlib.crc32(first_row.to(torch.bfloat16).float().numpy().tobytes(), checksum)
        return f"{checksum:08x}"

    def write(self, folder: Path) -> None:
        """Write the whole model into a new folder, on one rank."""
        folder.mkdir()
        self.copy_assets(folder)
        write_safetensors(folder, self.stored.specs, self.stored.read)

    def copy_assets(self, destination: Path) -> None:
        """Copy everything but the weights: the config, tokenizer, chat templates, processor and licence."""
        for path in self.folder.iterdir():
            if path.name == "additional_chat_templates":
                shutil.copytree(path, destination / path.name, copy_function=shutil.copyfile)
            elif path.is_file() and not _matches_any(path.name, NOT_ASSETS):
                shutil.copyfile(path, destination / path.name)
        self.write_replaced_assets(destination)

    def write_replaced_assets(self, destination: Path) -> None:
        """Write `replaced_assets` into a copy of the model's folder."""
        for name, text in self.replaced_assets.items():
            # The file may be a hard link into an earlier checkpoint, which must not change.
            (destination / name).unlink(missing_ok=True)
            (destination / name).write_text(text, encoding="utf-8")

    def _rebuild_table(self) -> None:
        """Join the parts' rules into `table`, and check their tensors."""
        self.table = [*self._language_rules, *self.encoder_rules, *itertools.chain(*self.head_rules.values())]
        self.shapes = source_shapes(self.table)
        # The MTP layer may have separate experts, which are fused only while the table has the layer.
        self.tensors = FusedExpertTensors(self.stored, self.shapes)
        self._check_shapes()

    def _check_prefixes(self) -> None:
        """Refuse the tensor names that a bug in some releases of transformers produces."""
        for name in self.stored.specs:
            if _MISPLACED_PREFIX.search(name):
                raise UserError(
                    f"{self.folder} has tensor names with a misplaced `language_model.`, such as {name}. Some releases "
                    "of transformers save Qwen3.5 that way. Rename the tensors, in the index too, so that the language "
                    "model's start with a single `model.language_model.` and the vision encoder's with `model.visual.`."
                )

    def _check_shapes(self) -> None:
        """Check that every tensor of the weight table is stored, with the right shape and a trainable dtype."""
        for name, shape in self.shapes.items():
            spec = self.tensors.specs.get(name)
            if spec is None:
                hint = self._missing_tensor_hint(name)
                raise UserError(f"{self.folder} lacks the tensor {name}, which its config.json calls for: {hint}")
            if spec.shape != shape:
                raise UserError(
                    f"{self.folder / spec.file}: {name} has the shape {list(spec.shape)}, "
                    f"but config.json calls for {list(shape)}. They are from different models."
                )
            if spec.dtype not in FLOAT_DTYPES:
                raise UserError(
                    f"{self.folder}: {name} is {spec.dtype}. Train from bf16, fp16 or fp32 weights, or from e4m3 ones "
                    "that a quantization_config in config.json describes."
                )

    def _missing_tensor_hint(self, name: str) -> str:
        """Return the likeliest reason that a tensor is missing."""
        without_prefix = name.removeprefix("model.").removeprefix("language_model.")
        for other in self.tensors.specs:
            if other.endswith(without_prefix) and other not in self.shapes and not is_mtp(other):
                return f"it has {other}, so its tensors were saved under another prefix. Rename them."
        if name == HEAD:
            return "set tie_word_embeddings if the model is tied"
        return "is a shard missing?"

    def _check_passed_through(self) -> None:
        """Refuse tensors that are neither in the weight table nor known to the family."""
        unknown = [name for name in self.passed_through if not _matches_any(name, self._family.passed_through)]
        unknown = [name for name in unknown if not is_added_head(name)]
        if unknown:
            raise UserError(
                f"{self.folder} holds {len(unknown)} tensor(s) that its config.json does not describe, such as "
                f"{unknown[0]}. Correct the config or remove them."
            )

    def _check_aliases(self) -> None:
        """Check that a tied model's stored head equals its embedding, judging by their first rows."""
        tensors = self.tensors
        for alias, name in self.aliases.items():
            first_rows = next(slices.cut(slices.whole(self.shapes[name]), 1 << 16))
            is_copy = tensors.specs[alias].shape == tensors.specs[name].shape and torch.equal(
                tensors.read(alias, first_rows).float(), tensors.read(name, first_rows).float()
            )
            if not is_copy:
                raise UserError(f"{self.folder}: {alias} differs from {name}; set tie_word_embeddings to false.")


def _as_json(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2) + "\n"


def _matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
