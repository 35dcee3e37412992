import pytest

from matrix import forked_vllm
from matrix.inputs import Inputs


@pytest.fixture(scope="session")
def fork_server():
    with forked_vllm.fork_server() as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv(forked_vllm.ADDRESS, address)
        yield


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("inputs"))
