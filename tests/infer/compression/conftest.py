import pytest


@pytest.fixture
def bank(model):
    return model.checkpoint.bank
