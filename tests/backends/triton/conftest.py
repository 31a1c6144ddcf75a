import pytest

from glowplug.jit.dependent import dependent_launches
from tests.support import INTERPRETING


@pytest.fixture(autouse=True)
def _check_prefetches(request):
    """Only dependent launches prefetch. The interpreter and the simulator check the addresses."""
    if INTERPRETING or request.config.getoption("--simulate"):
        with dependent_launches(True):
            yield
    else:
        yield
