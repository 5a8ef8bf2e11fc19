import pytest

from qcompile import api


@pytest.fixture
def built(monkeypatch):
    """Every model that the backend compiles."""
    models, model_of = [], api.model_of

    def recording(*args):
        models.append(model_of(*args))
        return models[-1]

    monkeypatch.setattr(api, "model_of", recording)
    return models
