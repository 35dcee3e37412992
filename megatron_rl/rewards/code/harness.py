"""This code runs a program and one test inside the sandbox. It travels as text, so it imports nothing of ours."""

import ast
import builtins
import contextlib
import inspect
import itertools
import json
import linecache
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

PROGRAM, TESTS = "solution.py", "tests.py"
MODULES = "bisect collections copy functools heapq itertools json math operator random re string sys typing"
STARRED = "string operator copy random heapq bisect functools itertools math typing collections"
"""LeetCode's and LiveCodeBench's judges give a program these modules' names. A later module's name wins."""


def is_check(node: ast.AST) -> bool:
    called = getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.Assert) or called.startswith("assert") or called == "raises"


def is_test(function: str) -> bool:
    return function == "check" or function.startswith("test")


def names_in(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)}


class Checks(ast.NodeTransformer):
    """It rewrites tests to report each check that runs, also one whose failure they catch, and each call's value."""

    def __init__(self) -> None:
        self.outcomes: set[bool] = set()

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = self._through("note", node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return self._through("passed" if is_check(node) else "plain", node)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        """In `try: f(); assert False` it is the handler that shows a pass."""
        tests = [each.test for each in ast.walk(node) if isinstance(each, ast.Assert)]
        expects_error = any(isinstance(test, ast.Constant) and not test.value for test in tests)
        self.generic_visit(node)
        for handler in node.handlers if expects_error else ():
            handler.body.insert(0, ast.Expr(self._through("passed", ast.Constant(None))))
        return node

    def note(self, claim: Any) -> bool:
        self.outcomes.add(holds := bool(claim))
        return holds

    def passed(self, value: Any) -> Any:
        self.outcomes.add(True)
        return value

    def plain(self, value: Any) -> Any:
        pending, seen = [value], set()
        while pending:
            if type(item := pending.pop()) in (int, float, str, bool) or id(item) in seen:
                continue
            seen.add(id(item))
            with contextlib.suppress(Exception):
                if type(item).__module__ != "builtins" and (item == object()) in (True, 1):
                    self.outcomes.add(False)  # It claims to equal anything.
            pending += item.values() if type(item) is dict else item if type(item) in (list, tuple, set) else ()
        return value

    def _through(self, method: str, value: ast.expr) -> ast.expr:
        return ast.Call(ast.Attribute(ast.Name("_checks", ast.Load()), method, ast.Load()), [value], [])


class Visible(dict[str, Any]):
    """The builtins of tests. The program's names come last, so it cannot replace `abs` or `len` for them."""

    program: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.program[name]


def judge(job_text: str) -> None:
    job, visible = json.loads(job_text), Visible(vars(builtins))
    linecache.clearcache()
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    usual = {name: __import__(name) for name in MODULES.split()}
    visible.update(usual)
    for module in map(usual.__getitem__, STARRED.split()):
        usual |= {name: getattr(module, name) for name in getattr(module, "__all__", dir(module)) if name[0] != "_"}
    vars(builtins).update(usual | visible)
    reads_input = not job["statements"] and not job["function"]
    program = sys.modules["__main__" if reads_input else "solution"] = ModuleType(
        "__main__" if reads_input else "solution"
    )
    try:
        helpers = _load(job["program"], job["preamble"], vars(program))
        if job["statements"]:
            # Not the usual functions: with them `assert gcd(4, 6) == 2` would pass any program.
            visible.program = vars(program)
            visible.update({n: usual[n] for n in ("inf", "List", "Optional", "deque") if n not in visible.program})
            _run_tests(job["statements"], job["function"], visible, helpers)
            print(f"\n{job['mark']}")
        elif job["function"]:
            function = vars(program).get(job["function"]) or getattr(program.Solution(), job["function"])
            value = json.dumps(function(*job["given"]), default=lambda v: v.tolist() if hasattr(v, "tolist") else [*v])
            print(f"\n{job['mark']}{value}")
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in (PROGRAM, TESTS)]
        sys.exit("".join([*traceback.format_list(frames[-10:]), *traceback.format_exception_only(error)]))


def _load(source: str, preamble: str, names: dict[str, Any]) -> dict[str, Any]:
    """Run the program after the preamble, if that is code. Returns what the preamble defined."""
    with contextlib.suppress(SyntaxError, ImportError, NameError):
        exec(preamble, names)
    helpers = {name: value for name, value in names.items() if name[0] != "_"}
    try:
        code = _compiled(source, PROGRAM)
    except SyntaxError:
        if not helpers:
            raise
        # HumanEval's prompt ends where the function's body starts, and a program may be just that body.
        code = _compiled(preamble + "".join(f"\n    {line}" for line in source.split("\n")), PROGRAM)
    exec(code, names)
    return helpers


def _compiled(source: str, file: str, tree: ast.Module | None = None) -> Any:
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return compile(tree or source, file, "exec")


def _run_tests(source: str, entry_point: str | None, visible: Visible, helpers: dict[str, Any]) -> None:
    tree, checks, program = ast.parse(source), Checks(), visible.program
    used, checked = names_in(tree), names_in(ast.parse(entry_point or ""))
    visible.update({name: value for name, value in helpers.items() if name not in checked})
    own = (used | checked) & program.keys()
    if not own - visible.keys() and "solution" not in source:
        if not own:
            raise NameError(f"the program does not define {entry_point or 'what the tests call'}")
        visible.update({name: program[name] for name in own})  # What is tested has a builtin's name.
    for runner in used & {"unittest", "pytest"}:
        setattr(__import__(runner), "main", lambda *_, **__: None)  # noqa: B010 - We run the tests, below.
    names: dict[str, Any] = {"__name__": "__main__", "__builtins__": visible, "__file__": TESTS, "_checks": checks}
    exec(_compiled(source, TESTS, ast.fix_missing_locations(checks.visit(tree))), names)
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            _run_class(names[node.name])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and is_test(node.name) and node.name not in used:
            _run_function(names[node.name], lambda: eval(entry_point or "", program))
    if checks.outcomes != {True}:
        raise AssertionError("a check failed" if checks.outcomes else "none of the tests' checks ran")


def _run_class(kind: type) -> None:
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
        for _, report in (*result.failures, *result.errors, *result.skipped[: len(result.skipped) == result.testsRun]):
            raise AssertionError(report)
    elif kind.__name__.startswith("Test"):
        for name in filter(lambda name: name.startswith("test"), dir(kind)):
            if setup := getattr(instance := kind(), "setup_method", None):
                _run_function(setup, lambda: None)
            _run_function(getattr(instance, name), lambda: None)


def _run_function(test: Callable[..., Any], candidate: Callable[[], Any]) -> None:
    """Once for each of pytest's sets of parameters. Any other parameter gets the function that is checked."""
    grids = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            keys, rows = mark.args[:2]
            keys = keys.replace(",", " ").split() if isinstance(keys, str) else keys
            rows = [r.values if hasattr(r, "marks") else r if keys[1:] else [r] for r in rows]
            grids.append([dict(zip(keys, row, strict=True)) for row in rows])
    required = [name for name, p in inspect.signature(test).parameters.items() if p.default is p.empty]
    for parts in itertools.product(*grids):
        arguments = {key: value for part in parts for key, value in part.items()}
        value = test(**arguments, **{name: candidate() for name in required if name not in arguments})
        if inspect.iscoroutine(value):
            __import__("asyncio").run(value)
