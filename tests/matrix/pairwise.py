"""Builds a covering array: a few cases in which every allowed pair of two factors' values appears.

A case is a dict that gives each factor a value. A rule is a part of a case that no case may contain.
"""

import itertools
import random
from collections import defaultdict

CANDIDATES = 8
"""Each case is the best of this many."""


def pairs_of(case):
    return {frozenset(pair) for pair in itertools.combinations(case.items(), 2)}


def all_pairs(factors):
    values = [(factor, value) for factor, its_values in factors.items() for value in its_values]
    return [frozenset((a, b)) for a, b in itertools.combinations(values, 2) if a[0] != b[0]]


class Space:
    """The cases of `factors` that break none of the `rules`."""

    def __init__(self, factors, rules):
        self._factors = factors
        self._rules_with = defaultdict(list)
        for rule in rules:
            for item in rule.items():
                self._rules_with[item].append(rule.items())

    def complete(self, part, order=lambda _case, _factor, values: values):
        """Return a case that contains `part`, or None if there is none. `order` sorts a factor's values, best first."""
        if not all(self._allows(part, factor, value) for factor, value in part.items()):
            return None
        return self._extend(part, order)

    def cover(self, pairs, *, seed, starts, cost):
        """Return cases that contain those of `pairs` that any case can.

        The cases take turns through `starts`, and each turn is a list of parts of which the case has one. Of a few
        candidates, the one with the most new pairs for its `cost` is taken.
        """
        draw = random.Random(seed)
        missing = dict.fromkeys(pair for pair in pairs if self.complete(dict(pair)))

        def by_new_pairs(case, factor, values):
            def new_pairs(value):
                return sum(frozenset((item, (factor, value))) in missing for item in case.items())

            return sorted(draw.sample(values, len(values)), key=new_pairs, reverse=True)

        def candidate(parts):
            start = draw.choice(parts)
            for pair in draw.sample(list(missing), len(missing)):
                part = dict(sorted(pair))
                if all(part.get(factor, value) == value for factor, value in start.items()):
                    case = self.complete(start | part, by_new_pairs)
                    if case:
                        return case
            return self.complete(start, by_new_pairs)

        cases = []
        while missing or len(cases) % len(starts):
            candidates = [candidate(starts[len(cases) % len(starts)]) for _ in range(CANDIDATES)]
            best = max(candidates, key=lambda case: len(pairs_of(case) & missing.keys()) / cost(case))
            cases.append({factor: best[factor] for factor in self._factors})
            for pair in pairs_of(best):
                missing.pop(pair, None)
        return cases

    def _allows(self, case, factor, value):
        extended = (case | {factor: value}).items()
        return not any(rule <= extended for rule in self._rules_with[factor, value])

    def _extend(self, case, order):
        """Search depth first. The factor that has lost the most values goes next, so a dead end shows early."""
        open_values = {
            factor: [value for value in values if self._allows(case, factor, value)]
            for factor, values in self._factors.items()
            if factor not in case
        }
        if not open_values:
            return case
        factor = min(open_values, key=lambda factor: len(open_values[factor]) / len(self._factors[factor]))
        for value in order(case, factor, open_values[factor]):
            complete = self._extend(case | {factor: value}, order)
            if complete:
                return complete
        return None
