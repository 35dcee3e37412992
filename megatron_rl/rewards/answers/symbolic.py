"""This module compares two formulas with SymPy, under limits that end the process. Only a worker imports it."""

import contextlib
import random
import re
import resource
import signal
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig
from sympy.core.relational import Relational

CPU_SECONDS = 3
MEMORY_BYTES = 1 << 30

_AS_WRITTEN = ConversionConfig(lowercase_symbols=False)
_DECIMAL = re.compile(r"(?<![\d.])(\d*\.\d+(?:[eE][-+]?\d{1,3})?|\d+[eE]\d{1,3})")
_FACTOR = re.compile(r"((?<![\w^])\d++|(?<![\w}])\(-?\d+\))\s?(?=[({\d]|\\(frac|binom|lfloor|lceil|gcd))")
"""The parser would add what follows it, as in a mixed number."""


def equivalent(reference: str, given: str, rounding: Fraction) -> bool:
    """One of them may be a decimal that is within `rounding` of the other, if that one's digits never end."""
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # SIGPROF has no handler, so it kills, even in one long integer operation. It counts CPU time, so a busy machine
    # does not change a score.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return bool(_same(_parse(reference), _parse(given), rounding))
    except Exception:  # The parser and SymPy raise every kind of error for what is no formula.
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _parse(text: str) -> Any:
    """Decimals become fractions, so that nothing is compared within a tolerance."""
    text = re.sub(r"(?<![\w^.])(\d+)\s?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", text)
    text = _DECIMAL.sub(lambda number: r"\frac{{{}}}{{{}}}".format(*Fraction(number[0]).as_integer_ratio()), text)
    text = _FACTOR.sub(r"\1\\cdot ", text)
    formula = latex2sympy(text, normalization_config=NormalizationConfig(boxed="none"), conversion_config=_AS_WRITTEN)
    return formula.subs(sympy.Symbol("i"), sympy.I) if isinstance(formula, sympy.Expr) else formula


def _same(first: Any, second: Any, rounding: Fraction = Fraction(0)) -> bool:
    both = first, second
    if any(isinstance(side, sympy.MatrixBase | sympy.MatrixExpr) for side in both):
        first, second = (sympy.Matrix(side.doit()) for side in both)
        return first.shape == second.shape and all(map(_same, first, second))
    if all(isinstance(side, Relational) for side in both) and _same_relation(first.canonical, second.canonical):
        return True
    if not all(isinstance(side, sympy.Expr) for side in both):
        return first == second or _as_set(first) == _as_set(second)
    first, second = first.doit(), second.doit()
    if first == second or (gap := first - second).is_Rational:
        return first == second or gap == 0
    if rounding and gap.is_number:
        return abs(gap.evalf(30)) <= rounding
    return not _differ_somewhere(first, second) and (sympy.simplify(gap) == 0 or gap.equals(0) is True)


def _same_relation(first: Relational, second: Relational) -> bool:
    """Whether one is a multiple of the other."""
    factor = sympy.simplify((first.lhs - first.rhs).doit() / (second.lhs - second.rhs).doit())
    turned = second.reversed.rel_op if factor.is_negative else second.rel_op
    return bool(factor.is_number and factor.is_nonzero) and first.rel_op == turned


def _as_set(formula: Any) -> Any:
    """An interval, or the values that an inequality in one variable allows."""
    if isinstance(formula, sympy.Tuple):
        return sympy.Interval.open(*formula.doit())
    if isinstance(formula, sympy.Set):
        return formula.doit()
    if formula.has(sympy.Eq):
        raise ValueError("equations with the same roots are not the same answer")
    return sympy.And(*sympy.And.make_args(formula)).doit().as_set()


def _differ_somewhere(first: sympy.Expr, second: sympy.Expr) -> bool:
    """A quick disproof at one point. Most answers are wrong, and simplifying them would take far longer."""
    draw, symbols = random.Random(0), sorted(first.free_symbols | second.free_symbols, key=str)
    point = {symbol: sympy.Rational(draw.randrange(1000, 3000), 1009) for symbol in symbols}
    with contextlib.suppress(TypeError, ValueError):
        a, b = (side.evalf(30, subs=point) for side in (first, second))
        return bool(a != 0 and b != 0 and abs(a - b) > (abs(a) + abs(b)) / 10**20)
    return False
