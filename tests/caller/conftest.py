import pytest

from abreast._caller import rehearsal


@pytest.fixture
def rehearsals(monkeypatch):
    """A list that gains an item with every rehearsal."""
    held = []

    def counted(*args, rehearse=rehearsal.Rehearsal.run):
        held.append(None)
        return rehearse(*args)

    monkeypatch.setattr(rehearsal.Rehearsal, "run", counted)
    return held
