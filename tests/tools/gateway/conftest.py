import pytest

from support.gateway import serving


@pytest.fixture(scope="module")
def gateway(daemon):
    with serving(daemon) as gateway:
        yield gateway
