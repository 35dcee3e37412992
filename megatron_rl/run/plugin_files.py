"""A run's folder keeps a copy of the user's code that its config names, in `plugins/`."""

import zlib
from collections.abc import Iterator

from megatron_rl.config import Config
from megatron_rl.run.earlier_files import replace_keeping
from megatron_rl.utils import plugins


def specs(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each function that the config names."""
    yield "loss", config.algorithm.loss
    if ":" in config.preference.loss:
        yield "loss", config.preference.loss
    yield "advantage", config.algorithm.advantage
    yield from (("teacher's prompt", teacher.prompt) for teacher in config.teachers.values() if teacher.prompt)
    for member in config.data_sets:
        yield "environment", member.env.name
        yield from (("tool", tool) for tool in member.env.tools)
        yield from (("reward", reward.name) for reward in member.rewards)


class PluginFiles:
    """The user's files. They are read at the start, so that the copy is of the code that runs."""

    def __init__(self, config: Config) -> None:
        self._folder = config.output_dir / "plugins"
        self._files: dict[str, bytes] = {}
        for name, content in filter(None, (plugins.source_of(spec) for _, spec in specs(config))):
            # Files in different folders may have the same name.
            while self._files.setdefault(name, content) != content:
                name = f"other_{name}"

    @property
    def fingerprints(self) -> dict[str, str]:
        return {f"the plugin {name}": f"{zlib.crc32(content):08x}" for name, content in self._files.items()}

    def write(self) -> None:
        for name, content in self._files.items():
            self._folder.mkdir(exist_ok=True)
            replace_keeping(self._folder / name, content)
