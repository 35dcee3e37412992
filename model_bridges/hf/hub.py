"""Find a model in a folder or on the Hugging Face hub. Where the hub cannot be reached, use the local cache.

`huggingface_hub` is imported inside the functions, since most processes never download anything.
"""

import functools
import logging
from pathlib import Path
from typing import Any

from model_bridges.errors import UserError

OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.bin.index.json")
"""Weight files in other formats than safetensors, which are never downloaded or copied."""
LOG_IN = "run `hf auth login` or set HF_TOKEN"
NOT_CACHED = (
    "the hub cannot be reached from here, and the local cache does not hold all of it. Download it on a machine that "
    "has a network and the same HF_HOME, as `megatron-rl submit` does."
)
"""The end of a sentence about a model or a data set."""
PROGRESS_DELAY_SECONDS = 3.0
"""How long a download must last before its progress is shown."""
logger = logging.getLogger(__name__)


def is_hub_id(name: str) -> bool:
    """Return whether a model's name is an id on the hub, such as `Qwen/Qwen3.5-2B`, and not a local path."""
    looks_like_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    return not Path(name).expanduser().exists() and not looks_like_path


def locate(name: str, weights: bool = True) -> Path:
    """Return the folder of a model, given a local path or a hub id. A model on the hub is downloaded first.

    With `weights=False`, only the small files are downloaded.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"The model {name} is a file. Name the folder that holds config.json.")
    if not is_hub_id(name):
        raise UserError(f"The model folder {path.absolute()} does not exist.")
    skipped = [*OTHER_WEIGHTS, "onnx/*", "original/*", "runs/*"]
    if not weights:
        skipped += ["*.safetensors", "*.distcp"]
    return download_model(name, without=skipped)


@functools.cache
def is_reachable() -> bool:
    """Return whether the hub answers within HF_HUB_ETAG_TIMEOUT seconds. A process asks only once.

    Some of the library's own requests have no time limit, so they hang behind a firewall that drops packets.
    """
    from huggingface_hub import constants, get_session, is_offline_mode

    if is_offline_mode():
        return False
    try:
        get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # The types are those of whichever HTTP client the library uses.
        logger.warning(
            "The Hugging Face hub does not answer (%s), so models and data come from the local cache. "
            "Set HF_HUB_OFFLINE=1 to skip this wait.",
            type(error).__name__,
        )
        return False
    return True


def download_model(name: str, *, only: list[str] | None = None, without: list[str] | None = None) -> Path:
    """Download a model's files into the cache and return their folder. `only` and `without` are glob patterns."""
    from huggingface_hub import snapshot_download

    is_offline = not is_reachable()
    try:
        folder = snapshot_download(
            name,
            allow_patterns=only,
            ignore_patterns=without,
            local_files_only=is_offline,
            tqdm_class=_delayed_progress_bar(),
        )
    except Exception as error:
        if is_offline:
            is_reachable.cache_clear()  # A notebook may try again once its network is back.
            raise UserError(f"The model `{name}` is not a folder here; {NOT_CACHED}") from None
        raise UserError(f"The model `{name}` is not a folder here; {_explain(error)}") from None
    return Path(folder)


def cached_folder(name: str) -> Path | None:
    """Return the folder of a model in the local cache, if it is there. The hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # The name is not a valid repository id.
        return None
    return Path(config).parent if isinstance(config, str) else None


def has_cached_weights(name: str) -> bool:
    """Return whether the local cache holds weights of a model. The hub is not asked."""
    folder = cached_folder(name)
    return folder is not None and any(folder.glob("*.safetensors"))


def _delayed_progress_bar() -> type:
    """Return a class of progress bars that stay hidden for a short download, as of a config or of cached weights."""
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, delay=PROGRESS_DELAY_SECONDS, **kwargs)

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            # tqdm's `delay` does not hold back an explicit refresh, which the hub's client asks for at each file.
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*args, **kwargs)

    return DelayedProgressBar


def _explain(error: Exception) -> str:
    """Say why a download failed, as the end of a sentence about the model."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return f"it is gated on the hub. Accept its terms on its page there, and then {LOG_IN}."
    if isinstance(error, RepositoryNotFoundError):
        return f"the hub has no such repository, or it is private. Correct the name, or {LOG_IN}."
    first_line = str(error).strip().partition("\n")[0]
    return f"the hub did not supply it: {first_line}"
