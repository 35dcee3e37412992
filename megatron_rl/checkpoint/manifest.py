"""The schema of `checkpoint.json`, which says what a checkpoint holds and where.

It is written last, so a folder that has one is complete. The names of all fields below are stored in checkpoints, and
must not change.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, NonNegativeInt, ValidationError, model_validator

from megatron_rl.training.mismatch import Baseline
from megatron_rl.training.optim.groups import POLICY
from model_bridges.errors import UserError
from model_bridges.hf.lora import Lora
from model_bridges.hf.tensor_files import DTYPES, TensorSpec, is_file_name, read_json
from model_bridges.mapping import is_added_head, is_mtp
from model_bridges.slices import TensorSlice

NAME = "checkpoint.json"
FORMAT = 1
"""The newest version of the format that this code reads."""
SOURCE = "source"
"""The folder with the source model's config, tokenizer and untrained tensors."""
CRITIC = "critic"
"""The folder with the checkpoint of the run's critic, if it has one."""
STARTING_MODEL = "starting model"
"""The key in `Progress.fingerprints` for the weights that the run began with."""
STARTING_ADAPTER = "model.adapter"
"""The key in `Progress.fingerprints` for the LoRA adapter that the run began with, if it had one."""


class DamagedCheckpoint(UserError):
    """A checkpoint has a missing, truncated or corrupt file."""


def _check_file_name(name: str) -> str:
    if not is_file_name(name):
        raise ValueError("must name a file inside the checkpoint")
    return name


def _check_tensor_spec(spec: TensorSpec) -> TensorSpec:
    if spec.dtype not in DTYPES:
        raise ValueError(f"{spec.dtype} is not a known type")
    _check_file_name(spec.file)
    return spec


class Retention(BaseModel, frozen=True):
    """The rule by which a run keeps its checkpoints."""

    keep: NonNegativeInt
    """How many of the newest are kept; 0 is all."""
    metric: str | None
    """The evaluation metric whose best checkpoint is kept too."""
    lowest_is_best: bool
    evaluation: str
    """A fingerprint of the held-out data and of the settings that its scores depend on."""
    comparable_from: NonNegativeInt
    """The first step that was evaluated under that fingerprint."""


class Training(BaseModel):
    """What an export's model card says of the run."""

    base: str
    data: list[str]
    method: str
    template_arguments: dict[str, Any] = {}


class Progress(BaseModel):
    """How far a run has come: everything besides tensors that a resume needs."""

    step: NonNegativeInt = 0
    updates: NonNegativeInt = 0
    """The number of optimizer updates, for Adam's bias correction."""
    head_updates: dict[str, NonNegativeInt] = {}
    """The same for each auxiliary head, by its name. A head's training may start later than the policy's."""
    head_states: dict[str, dict[str, Any]] = {}
    """Each auxiliary head's `state_dict`, by its name."""
    tasks_drawn: NonNegativeInt = 0
    """How many tasks the run has drawn from its data."""
    model_path: str = ""
    """The model that the run started from."""
    adapter_path: str | None = None
    """The LoRA adapter that the run started from."""
    reference_path: str | None = None
    critic_path: str | None = None
    """The model that the run's critic started from, unless that was the policy's."""
    fingerprints: dict[str, str] = {}
    """Hashes of the training data, the frozen models and the plugins, so that a resume notices a change."""
    rows_drawn: dict[str, NonNegativeInt] = {}
    """The rows drawn from each data set, including skipped ones. If empty, they follow from `tasks_drawn`."""
    pass_rates: dict[str, dict[int, float]] = {}
    """The share of correct episodes in each row's latest group, by data set and row."""
    gap_history: list[Baseline] = []
    """The train-inference mismatch of the last steps, with which the next step's engines are compared."""
    gap_settings: str = ""
    """A fingerprint of the precision settings under which `gap_history` was measured."""
    retention: Retention | None = None
    """The rule that this checkpoint was saved under."""
    training: Training | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_mtp_updates(cls, values: Any) -> Any:
        """Read `mtp_updates`, which checkpoints up to release 93a7aa4 have in place of `head_updates`."""
        if isinstance(values, dict) and values.get("mtp_updates"):
            return {"head_updates": {"mtp": values["mtp_updates"]}} | values
        return values

    def updates_of(self, group: str) -> int:
        """Return how often a parameter group has been updated."""
        return self.updates if group == POLICY else self.head_updates.get(group, 0)

    def with_updates(self, by_group: Mapping[str, int]) -> Self:
        """Return a copy with these numbers of updates. A group that is not named has none."""
        head_updates = dict(by_group)
        updates = head_updates.pop(POLICY, 0)
        return self.model_copy(update={"updates": updates, "head_updates": head_updates})


class Chunk(BaseModel):
    """A rectangular region of a tensor, which `torch.save` stored in a range of bytes of a file."""

    corner: list[NonNegativeInt]
    """The index of its first element in the whole tensor."""
    shape: list[NonNegativeInt]
    file: Annotated[str, AfterValidator(_check_file_name)]
    offset: NonNegativeInt
    length: NonNegativeInt
    """`offset` and `length` are in bytes."""

    @property
    def region(self) -> TensorSlice:
        return tuple(range(start, start + size) for start, size in zip(self.corner, self.shape, strict=True))


class Manifest(BaseModel):
    """The content of checkpoint.json."""

    format: Literal[1]
    progress: Progress
    specs: dict[str, Annotated[TensorSpec, AfterValidator(_check_tensor_spec)]]
    """The source model's tensors, as an export writes them."""
    aliases: dict[str, str]
    """For each tied tensor, the name of the tensor whose chunks it shares."""
    lora: Lora | None = None
    """With LoRA the chunks are the adapters', and all of the source's tensors are untrained."""
    chunks: dict[str, list[Chunk]]
    """The chunks of each saved tensor, by `<state>/<tensor name>`."""
    sizes: dict[str, NonNegativeInt]
    """The size in bytes of every other file, by its path in the checkpoint."""

    @property
    def trained_names(self) -> set[str]:
        """The names of the tensors that have optimizer state."""
        return {key.removeprefix("exp_avg/") for key in self.chunks if key.startswith("exp_avg/")}

    @property
    def trained_heads(self) -> list[str]:
        """The heads that were trained beside any adapters, each as the start of its tensors' names, such as `mtp`."""
        names = [name for name in self.trained_names if is_mtp(name) or is_added_head(name)]
        heads = {name.removeprefix("heads.").partition(".")[0] for name in names}
        # A head that has rested in every step is as it was.
        unchanged = {head for head in self.progress.head_states if not self.progress.updates_of(head)}
        return sorted(heads - unchanged)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read a checkpoint's manifest, and check that every file in it has its recorded size."""
        try:
            values = read_json(folder / NAME)
        except UserError as error:
            raise DamagedCheckpoint(str(error)) from None
        version = values.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise UserError(f"{folder} has checkpoint format {version}, from a later megatron-rl. Upgrade.")
        try:
            manifest = cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            field = ".".join(str(part) for part in first_error["loc"])
            raise DamagedCheckpoint(f"{folder / NAME} is damaged at {field}: {first_error['msg']}.") from None
        for name, size in manifest.sizes.items():
            _check_file_size(folder / name, size)
        return manifest


def _check_file_size(path: Path, expected_bytes: int) -> None:
    if not path.is_file():
        problem = "is missing"
    elif path.stat().st_size != expected_bytes:
        problem = f"has {path.stat().st_size:,} of {expected_bytes:,} bytes"
    else:
        return
    raise DamagedCheckpoint(f"The checkpoint file {path} {problem}. Restore it, or use another checkpoint.")
