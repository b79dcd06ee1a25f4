import pytest

from slotrain import Predictor
from tests.support.served import CONTEXT, ROWS, Served, publish_days


@pytest.fixture(scope="session")
def updates(tmp_path_factory):
    """A full model and three deltas, and then the same again."""
    return publish_days(tmp_path_factory.mktemp("follow"), 8)


@pytest.fixture(scope="session")
def expected():
    """The reply that a model owes to `REQUEST`."""

    def reply(update):
        predictor = Predictor(update)
        scores = predictor.predict([CONTEXT | row for row in ROWS])
        return {"scores": pytest.approx(scores.tolist(), abs=1e-6), "steps": predictor.steps}

    return reply


@pytest.fixture(scope="session")
def server(updates):
    """It is given a delta, and stays with that although later ones lie beside it."""
    with Served(updates[2]) as served:
        yield served


@pytest.fixture(scope="session")
def predictor(updates):
    return Predictor(updates[2])
