import pytest

from sparkhf.engine.remote import connection


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0.05)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
