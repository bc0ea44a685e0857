import pytest

from abreast._sharding import functions, registry, tracker


@pytest.fixture
def break_rule(monkeypatch):
    """`break_rule(name, rule)` gives a torch function another function's rule, until the test ends."""

    def forget():
        functions.traits_of.cache_clear()
        tracker._plans.clear()

    def replace(name, rule):
        monkeypatch.setitem(registry.RULES, name, registry.RULES[name]._replace(function=rule))
        forget()

    yield replace
    forget()
