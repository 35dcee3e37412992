import importlib.metadata

from model_bridges.runtime.optional import importing


def test_the_quick_list_of_distributions_is_pythons_own():
    thorough = importlib.metadata.packages_distributions
    with importing(without=()):
        assert importlib.metadata.packages_distributions is not thorough
        found = importlib.metadata.packages_distributions()
    assert importlib.metadata.packages_distributions is thorough
    expected = {name: own for name, own in thorough().items() if name.isidentifier()}
    assert {name: found.get(name) for name in expected} == expected
    assert found["yaml"] == ["PyYAML"]
