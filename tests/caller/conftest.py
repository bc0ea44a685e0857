import pytest

from abreast._caller import engine


@pytest.fixture
def rehearsals(monkeypatch):
    """A list that gains an item with every rehearsal."""
    held = []

    def counted(*args, rehearse=engine.rehearse):
        held.append(None)
        return rehearse(*args)

    monkeypatch.setattr(engine, "rehearse", counted)
    return held
