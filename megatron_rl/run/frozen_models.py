"""This module opens the teachers and the KL reference that a config names, and checks them against the policy."""

import filecmp
import logging
from pathlib import Path
from typing import Any

from megatron_rl.chat.tokenizer import has_tokenizer, load_model_tokenizer
from megatron_rl.config import Config, TeacherConfig
from megatron_rl.config.teacher import teacher_key
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.engines.teacher_servers import TeacherServers
from megatron_rl.run import end_tokens, record
from megatron_rl.run.served_teacher import ServedTeacher
from megatron_rl.run.starting import frozen_paths, starting_model, without_weights
from megatron_rl.training.frozen import FrozenModel, Scorer
from megatron_rl.training.self_distillation import PromptedTeacher, SelfTeacher
from megatron_rl.training.teachers import Teachers
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class FrozenModels:
    """A run's teachers and KL reference. The constructor is collective, checks them, and loads no weights."""

    def __init__(self, config: Config, policy: HFCheckpoint) -> None:
        self._config = config
        self._policy = policy
        keys = {teacher.path: teacher_key(name) for name, teacher in config.teacher_models.items()}
        for path, key in (keys | {config.reference.path: "reference"}).items():
            if path:
                self.check_vocabulary(f"{key}.path", path)
        self._adopt_end_tokens()
        self.named = {path: starting_model(config, path) for path in frozen_paths(config)}
        self.architectures = {path: model.architecture for path, model in self.named.items()}
        starts_as_reference = TrainerSettings.of(config).starts_as_reference
        self.reference = starting_model(config) if starts_as_reference else self.named.get(config.reference.path or "")

    def fingerprints(self, *, has_images: bool) -> dict[str, str]:
        """Return a checksum of each model's weights, by the key that names it."""
        named = {path: model.with_parts(vision=has_images) for path, model in self.named.items()}
        teachers = self._config.teacher_models.items()
        models = {f"{teacher_key(name)}.path": named.get(teacher.path or "") for name, teacher in teachers}
        # Checkpoints record the starting model's checksum without its vision encoder.
        models[record.REFERENCE] = named.get(self._config.reference.path or "", self.reference)
        return {key: record.weights_fingerprint(model) for key, model in models.items() if model}

    def check_vocabulary(self, key: str, path: str) -> None:
        """Refuse the model that `key` names, if it cannot read the policy's token ids. This is collective."""
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                with without_weights(path) as folder:
                    self._check_vocabulary(f"{key}, {path},", folder)

    def check_images(self) -> None:
        """Refuse a frozen model that cannot take the policy's images."""
        for path, model in self.named.items():
            self.check_images_of(path, model)

    def check_images_of(self, path: str, model: HFCheckpoint) -> None:
        """Refuse a model that cannot take the policy's images."""
        reason = "The run has images"
        cell = self._policy.image_format(reason).shape.cell
        if model.with_parts(vision=True).image_format(reason).shape.cell != cell:
            raise UserError(f"{path} cuts an image into other tokens than the policy does. Name another model.")

    def load_teachers(self, trainer: Trainer) -> Teachers | None:
        """Load the teachers, if there are any. A model that teaches several sets is loaded once."""
        teachers = self._config.teachers
        keys = {name: (teacher.path, teacher.engine, teacher.frozen) for name, teacher in teachers.items()}
        distinct = {keys[name]: teacher for name, teacher in teachers.items()}
        plain = {key: self._load(teacher, trainer) for key, teacher in distinct.items()}
        train = trainer.config.train
        prompted = {key: PromptedTeacher(scorer, trainer.model.layout, train) for key, scorer in plain.items()}
        by_set: dict[str, Scorer] = {}
        for name, teacher in teachers.items():
            by_set[name] = prompted[keys[name]] if teacher.prompt else plain[keys[name]]
        return Teachers(by_set, trainer.model, train) if by_set else None

    def _load(self, teacher: TeacherConfig, trainer: Trainer) -> Scorer:
        config = self._config
        policy = trainer.model
        if teacher.is_self:
            return SelfTeacher(trainer, frozen=teacher.frozen)
        if teacher.engine == "trainer":
            source = self.named[teacher.path or ""]
            return FrozenModel(
                source, policy.layout, TrainerSettings.of(config), vision=policy.spec.vision, offload=teacher.offload
            )
        servers = TeacherServers(teacher, config.rollout, config.output_dir)
        with phase("Asking the teacher's servers"), distributed.raise_on_all_ranks():
            servers.score([([0, 0], ())] if distributed.rank() == 0 else [])
        return ServedTeacher(servers, policy)

    def _adopt_end_tokens(self) -> None:
        """Make the teachers' end tokens the policy's too. It learns to end as they do, which must stop it."""
        tokens: set[int] = set()
        paths = {teacher.path for teacher in self._config.teacher_models.values() if teacher.path}
        with distributed.raise_on_all_ranks():
            for path in paths if distributed.rank() == 0 else ():
                with without_weights(path) as folder:
                    tokens.update(self._end_tokens(folder))
        if paths:
            new = end_tokens.add(self._policy, distributed.broadcast(tokens))
            if new:
                logger.info("The teacher's end tokens %s stop the policy too, and are exported with it.", new)

    def _end_tokens(self, folder: Path) -> list[int]:
        tokens = end_tokens.named_in_files(folder)
        if has_tokenizer(folder):
            tokens.append(self._tokenizer(folder).eos_token_id)
        return [token for token in tokens if token is not None]

    def _check_vocabulary(self, title: str, folder: Path) -> None:
        """Refuse a model that cannot score the policy's token ids. A larger one may pad its embedding further."""
        policy = self._policy
        policy_rows = policy.architecture.vocab
        rows = HFModelConfig.read(folder).architecture.vocab
        remedy = "It must score the policy's own token ids. Name a model of its family."
        can_compare = has_tokenizer(folder) and has_tokenizer(policy.folder)
        if rows < policy_rows or (rows > policy_rows and not can_compare):
            raise UserError(
                f"{title} has another vocabulary than the policy: {rows:,} tokens, not {policy_rows:,}. {remedy}"
            )
        if not can_compare:
            logger.warning("%s or the policy has no tokenizer, so only their vocabularies' sizes are compared.", title)
            return
        equal_files, _, _ = filecmp.cmpfiles(folder, policy.folder, ["tokenizer.json"], shallow=False)
        if equal_files:
            return
        expected = self._tokenizer(policy.folder).get_vocab()
        found = self._tokenizer(folder).get_vocab()
        differing = [token for token in expected if found.get(token) != expected[token]]
        if differing:
            token = min(differing, key=expected.__getitem__)
            raise UserError(
                f"{title} has another vocabulary than the policy: its tokenizer gives {token!r} the id "
                f"{found.get(token)}, not {expected[token]}. {remedy}"
            )

    def _tokenizer(self, folder: Path) -> Any:
        return load_model_tokenizer(folder, trust_remote_code=self._config.model.trust_remote_code)
