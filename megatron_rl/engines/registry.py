"""The registry, `output_dir/servers/`, holds the job's token and the addresses of its rollout servers."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from model_bridges.errors import UserError

TOKEN = "MEGATRON_RL_TOKEN"


class Registry:
    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir.absolute() / "servers"

    def token(self) -> str:
        """From the environment, or from a file that only its owner reads and that the first to ask makes."""
        if given := os.environ.get(TOKEN):
            return given
        path = self.folder / "token"
        try:
            if not path.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft, contextlib.suppress(FileExistsError):
                    print(secrets.token_hex(32), file=draft, flush=True)
                    os.link(draft.name, path)
            token = path.read_text().strip()
        except OSError as error:
            raise UserError(f"Cannot use {path}: {error.strerror}. Mend that, or set {TOKEN}.") from None
        if not token:
            raise UserError(f"{path} is empty. Remove it, and another token is made.")
        return token

    def addresses(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.server"))

    @contextlib.contextmanager
    def listing(self, address: str) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{address}.server").touch()
        try:
            yield
        finally:
            self.forget(address)

    def forget(self, address: str) -> None:
        """Also for the trainer, since a server that is killed cannot."""
        (self.folder / f"{address}.server").unlink(missing_ok=True)
