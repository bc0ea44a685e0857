"""Whatever a program returns, stores, aliases or edits, it sees what it would with the plain model."""

import pytest

import abreast
from tests.controller.programs import empty_model, furnish, program, run
from tests.controller.support import differences

BLOCK = 30


@pytest.mark.parametrize(("first_seed", "devices"), [(block * BLOCK, 2 + (block % 3 == 2)) for block in range(10)])
@pytest.mark.sampled(3)
def test_a_random_program_is_split_and_sees_what_it_does_with_the_plain_model(first_seed, devices):
    model = abreast.parallelize(furnish(empty_model()), devices)
    for seed in range(first_seed, first_seed + BLOCK):
        source, before = program(seed), abreast.status(model)
        (expected, plain_error), (found, error) = run(source, empty_model()), run(source, model)
        after = abreast.status(model)
        faults = list(differences(found, expected))[:8]
        if after.whole_calls > before.whole_calls:
            faults.append(f"A call ran whole: {after.last_reason}")
        if expected["steps"] and after.split_calls == before.split_calls:
            faults.append("No call was split.")
        if faults:
            faults.append(f"It raised {error!r}, and with the plain model {plain_error!r}.")
            raise AssertionError("\n".join([f"The program of seed {seed} went wrong.\n", source, *faults])) from error
