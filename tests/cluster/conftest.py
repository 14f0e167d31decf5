"""One cluster serves the tests. Those that harm a worker use a third, and leave two behind."""

import pytest

import gds_store as gs
from gds_store.memory import cuda
from gds_store.memory.driver import NoGpu
from tests.cluster.clusters import Cluster, patiently
from tests.support import optional


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    optional("distributed")
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.add("a")
        started.add("b")
        yield started


@pytest.fixture(scope="session")
def client(cluster):
    with optional("distributed").Client(cluster.address, set_as_default=False) as connected:
        connected.wait_for_workers(2, timeout=60)
        yield connected


@pytest.fixture
def make_pool(request, client, cluster, monkeypatch):
    """Unless the test asks for `cupy`, this process has no GPU while it runs."""
    if "cupy" not in request.fixturenames:
        monkeypatch.setattr(cuda, "_state", NoGpu("the client has no GPU"))
    pools = []

    def make(**options):
        pools.append(pool := patiently(lambda: gs.AcceleratorPool(client, **options)))
        patiently(lambda: pool.nodes.keys() == cluster.workers.keys())
        return pool

    yield make
    for pool in pools:
        pool.close()
    for name in cluster.workers.keys() - {"a", "b"}:
        cluster.kill(name)


@pytest.fixture
def pool(make_pool):
    return make_pool()


@pytest.fixture
def gpu_nodes(cluster):
    if not cluster.gpus:
        pytest.skip("needs nodes with a GPU, real or simulated")
