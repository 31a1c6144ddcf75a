import pytest

from tests.promises.support import plain_machine


@pytest.fixture(autouse=True)
def _plain_machine():
    with plain_machine():
        yield
