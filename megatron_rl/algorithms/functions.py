"""A loss or an advantage is a plain function that gets what its parameters name, whether it is built in or a user's."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from megatron_rl.utils import plugins
from model_bridges.errors import UserError

type Spec = str | Callable[..., Any]
"""A built-in's name, `file.py:name`, `module:name`, or the function itself."""


class Function:
    """A loss, an advantage or a teacher's prompt function, with the arguments that its parameters name.

    Args:
        spec: The function, or its name.
        kind: What messages call it, such as "loss".
        built_in: The built-in functions of that kind, by name.
        inputs: The parameters whose values come with each call.
        options: `algorithm.options`, of which the function gets those that it takes.
        settings: Values for the parameters that have no default and no option.
    """

    def __init__(
        self,
        spec: Spec,
        kind: str,
        built_in: Mapping[str, Callable[..., Any]],
        inputs: Collection[str],
        options: Mapping[str, Any],
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        settings = settings or {}
        self._function = plugins.resolve(spec, kind, built_in) if isinstance(spec, str) else spec
        self.is_built_in = isinstance(spec, str) and spec in built_in
        self.title = f"The {kind} `{spec if isinstance(spec, str) else plugins.name_of(spec)}`"
        if inspect.isclass(self._function) or plugins.is_async(self._function):
            raise UserError(f"{self.title} must be a plain function or an instance, not a class or `async`.")

        parameters = plugins.parameters(self._function).values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.inputs = [name for name in named if name in inputs]
        """The inputs that the function reads."""
        self.options = {name: value for name, value in options.items() if takes_kwargs or name in named}
        reserved = [name for name in self.options if name in inputs]
        if reserved:
            raise UserError(
                f"{self.title} gets `{reserved[0]}` from the run, so algorithm.options cannot set it. Rename it."
            )

        required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
        unfilled = [name for name in required if name not in inputs and name not in options]
        unknown = [name for name in unfilled if name not in settings]
        if unknown:
            similar = difflib.get_close_matches(unknown[0], inputs, n=1)
            hint = f" Did you mean `{similar[0]}`?" if similar else ""
            raise UserError(
                f"{self.title} has the unknown parameter `{unknown[0]}`.{hint} Give it in algorithm.options, or ask "
                f"for: {', '.join(inputs)}."
            )
        self._fixed = {name: settings[name] for name in unfilled} | self.options

    def __call__(self, providers: Mapping[str, Callable[[], Any]]) -> Any:
        """Call the function. Each provider makes one input's value, and is called only if the function reads it."""
        arguments = {name: providers[name]() for name in self.inputs}
        try:
            return self._function(**arguments, **self._fixed)
        except (Exception, SystemExit) as error:
            # A built-in's TypeError or ValueError comes from its options. Any other error of one is our fault.
            if self.is_built_in and not isinstance(error, TypeError | ValueError):
                raise
            raise UserError(f"{self.title} failed with {plugins.describe(error)}.") from error


def check_options(options: Collection[str], *functions: Function) -> None:
    """Refuse an option that none of the `functions` takes."""
    unused = [name for name in options if not any(name in function.options for function in functions)]
    if unused:
        titles = " nor ".join(function.title.replace("The", "the", 1) for function in functions)
        raise UserError(f"algorithm.options.{unused[0]}: neither {titles} has that parameter. Correct or remove it.")
