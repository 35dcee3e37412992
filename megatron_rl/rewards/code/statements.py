"""This module reads tests that are Python, without running them, and refuses those that no program could fail."""

import ast
import builtins
import importlib.util
import warnings
from collections.abc import Iterator

from megatron_rl.rewards.code.harness import is_check, is_test, names_in

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def can_fail(source: str, has_entry_point: bool) -> bool:
    """Whether a check that depends on something would run. A ValueError says why the text cannot run at all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{source!r:.80} holds no test cases: it is neither JSON nor Python ({error}).") from None
    if "pytest" in (used := names_in(tree)) and not importlib.util.find_spec("pytest"):
        raise ValueError("they use pytest, which is not installed. Run `pip install pytest`.")
    defined = {node.name: node for node in tree.body if isinstance(node, _DEFINITIONS)}
    started = [node for name, node in defined.items() if name not in used and _is_test(node)]
    for node in started:
        if not isinstance(node, ast.ClassDef) and len(needs := _parameters(node)) > has_entry_point:
            raise ValueError(
                f"nothing calls `{node.name}({', '.join(needs)})`. Call it in the tests, or name the function that "
                "it checks in the column `entry_point`. pytest's fixtures are not supported."
            )
    pending, reached = [*started, *(node for node in tree.body if not isinstance(node, _DEFINITIONS))], []
    while pending:
        reached.append(part := pending.pop())
        pending += [defined.pop(name) for name in names_in(part) & defined.keys()]
    checks = [check for node in reached for check in _running(node) if is_check(check)]
    return any(not _always_holds(check) for check in checks) and _needs_a_program(tree, bool(started))


def _is_test(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in node.bases)
    return is_test(node.name)


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    """Those that neither a default nor `parametrize` fills."""
    marks = " ".join(map(ast.unparse, function.decorator_list))
    required = function.args.args[: len(function.args.args) - len(function.args.defaults)]
    return [parameter.arg for parameter in required if "parametrize" not in marks or parameter.arg not in marks]


def _running(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below this one, without those under `if False:`."""
    yield node
    is_off = isinstance(node, ast.If | ast.While) and isinstance(node.test, ast.Constant) and not node.test.value
    for child in getattr(node, "orelse", []) if is_off else ast.iter_child_nodes(node):
        yield from _running(child)


def _always_holds(node: ast.AST) -> bool:
    match node:
        case ast.Assert(test=test):
            return _always_holds(test)
        case ast.Constant(value=value):
            return bool(value)
        case ast.Tuple(elts=[_, *_]) | ast.List(elts=[_, *_]) | ast.Lambda() | ast.GeneratorExp():
            return True  # As in `assert (x == 1, "why")`.
        case ast.BoolOp(op=ast.Or(), values=values):
            return any(map(_always_holds, values))
        case ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right]) if ast.dump(left) == ast.dump(
            right
        ):
            return True
        case ast.Call(func=ast.Attribute(attr="assertTrue"), args=[claim, *_]):
            return _always_holds(claim)
    return isinstance(node, ast.expr) and not names_in(node)


def _needs_a_program(tree: ast.Module, has_started_test: bool) -> bool:
    """False for tests that define all that they call, such as a solution with its own asserts."""
    nodes = list(ast.walk(tree))
    if has_started_test or any(
        isinstance(node, ast.Import | ast.ImportFrom) and "solution" in ast.unparse(node) for node in nodes
    ):
        return True
    own = {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    free = names_in(tree) - own
    # MBPP has a task whose function is called `sum`.
    return bool(free - set(dir(builtins)) if own else free)
