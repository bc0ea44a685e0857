import pytest
import torch

import abreast
from abreast._controller.sessions import current
from abreast._sharding import functions, registry, tracker
from tests.sharding.ranks import runner


@pytest.fixture(autouse=True)
def own_runners(workers):
    yield
    runner.cache_clear()


def replace_rule(rows, name, rule):
    registry.RULES[name] = registry.RULES[name]._replace(function=rule)
    functions.traits_of.__self__.clear()
    tracker.plans.clear()
    return rows


@pytest.fixture
def break_rule():
    """`break_rule(name, rule, replicas)` gives a torch function another function's rule, until the test ends."""
    broken = []

    def replace(name, rule, replicas):
        def everywhere():
            abreast.rowwise(replace_rule)(rows, name, rule)
            current.controller.team.routes.clear()

        broken.append((name, registry.RULES[name].function, model := runner(replicas)))
        model(rows := torch.empty(replicas), everywhere)

    yield replace
    for name, rule, model in reversed(broken):
        replace_rule(None, name, rule)
        abreast.release(model)
