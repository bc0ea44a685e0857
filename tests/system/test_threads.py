"""While a replica runs in the caller, OpenMP's other threads are parked, unless the user has turned that off."""

import pytest

from tests.support import run_script


@pytest.mark.parametrize(("switch", "parked"), [("1", [1]), ("0", [])])
@pytest.mark.slow
def test_the_environment_says_whether_threads_are_parked(tmp_path, monkeypatch, switch, parked):
    monkeypatch.setenv("ABREAST_PARK_THREADS", switch)
    source = """
        import torch
        from abreast._system import threads

        counts, park = [], threads._parked
        threads._parked = lambda runtime, count: counts.append(count) or park(runtime, count)
        torch.set_num_threads(2)
        with threads.limited_to(1):
            within = torch.get_num_threads()
        print(counts, within, torch.get_num_threads())
    """
    assert run_script(tmp_path, source) == f"{parked} 1 2\n"
