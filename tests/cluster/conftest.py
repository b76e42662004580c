"""The operator in a pod, and emulators that run containers. Start these with `make test-cluster`."""

import itertools
import os

import pytest

from poolkeeper.api import names
from poolkeeper.sandbox.azure import AzureEmulator
from poolkeeper.sandbox.certificates import create_certificate
from poolkeeper.sandbox.containers import LABEL, Engine
from poolkeeper.sandbox.google import GoogleEmulator
from poolkeeper.sandbox.sandbox import SPEEDUP, Sandbox, open_storage
from tests.cluster import images, node
from tests.cluster.api import open_api
from tests.cluster.relay import relayed
from tests.cluster.release import CERTIFICATES, NAMESPACE, Release
from tests.support.cluster import Namespace

_numbers = itertools.count()
_CRDS = [f"{plural}.{names.GROUP}" for plural in names.PLURALS.values()]
_TEST_LABEL = "poolkeeper.dev/cluster-test"
_IMAGES = {
    "root": f'FROM {images.UBUNTU}\nWORKDIR /opt/app\nENTRYPOINT ["false"]\nCMD ["left", "over"]',
    "non-root": f"FROM {images.UBUNTU}\nWORKDIR /opt/app\nUSER 1234:1234",
    "busybox": f"FROM {images.BUSYBOX}\nWORKDIR /opt/app",
    "non-root-busybox": f"FROM {images.BUSYBOX}\nWORKDIR /opt/app\nUSER 4321:4321",
    "no-shell": f'FROM {images.BUSYBOX}\nRUN --network=none ["rm", "/bin/sh"]',
}


def pytest_addoption(parser):
    parser.addoption("--own-node", action="store_true")
    parser.addoption("--cromwell", action="store_true")
    for name in ("--context", "--address", "--image"):
        parser.addoption(name)


def pytest_configure(config):
    if config.option.own_node:
        vars(config.option).update(context=node.CONTEXT, address=node.ADDRESS, image=images.OPERATOR)
    elif not config.option.context:
        raise pytest.UsageError("start these tests with `make test-cluster`")


def pytest_collection_modifyitems(items):
    """Those that need a cluster without our CRDs go before the chart is installed."""
    items.sort(key=lambda item: "release" in item.fixturenames)


class WatchedEngine(Engine):
    """Keeps what each container printed, since a VM's files go with it."""

    def __init__(self, program):
        super().__init__(program)
        self.printed = []

    async def run(self, container, env, folder, host_root):
        code = await super().run(container, env, folder, host_root)
        self.printed += (folder / "stdout.txt").read_text().splitlines()
        print(f"exit {code}: {(folder / 'stderr.txt').read_text()}")
        return code

    async def containers(self):
        return set((await self.call("ps", "--all", "--quiet", f"--filter=label={LABEL}")).split())


@pytest.fixture(scope="session", autouse=True)
async def namespaces(pytestconfig):
    if pytestconfig.option.own_node:
        await node.prepare_namespaces()


@pytest.fixture(scope="session")
async def session_engine(pytestconfig):
    engine = WatchedEngine((await Engine.find()).program)
    # The test node's store outlasts a run that is killed, and a container left there keeps its image from going.
    if pytestconfig.option.own_node and (left := await engine.containers()):
        await engine.call("rm", "--force", "--volumes", *left)
    return engine


@pytest.fixture
async def engine(session_engine):
    """No test may leave a container behind."""
    session_engine.printed.clear()
    before = await session_engine.containers()
    yield session_engine
    assert await session_engine.containers() <= before


@pytest.fixture(scope="session")
async def task_images(session_engine, tmp_path_factory):
    context, tags = tmp_path_factory.mktemp("images"), {kind: f"localhost/poolkeeper-test:{kind}" for kind in _IMAGES}
    for kind, recipe in _IMAGES.items():
        (context / "Dockerfile").write_text(recipe)
        await session_engine.call("build", f"--tag={tags[kind]}", str(context), timeout=900)
    yield tags
    await session_engine.call("rmi", *tags.values())


@pytest.fixture(scope="session")
async def own_plane(pytestconfig, tmp_path_factory):
    """The test node's control plane. None on a cluster that the user has named."""
    if not pytestconfig.option.own_node:
        yield None
        return
    async with node.open_node(tmp_path_factory.mktemp("node", numbered=False)) as plane:
        os.environ["KUBECONFIG"] = str(plane.kubeconfig)
        yield plane


@pytest.fixture(scope="session")
async def api(pytestconfig, own_plane, tmp_path_factory):
    async with open_api(pytestconfig.option.context, tmp_path_factory.mktemp("proxy") / "kubectl.log") as api:
        yield api


@pytest.fixture(scope="session")
async def sandbox(api, session_engine, pytestconfig, tmp_path_factory):
    """Its variables are the pod's."""
    folder, address = tmp_path_factory.mktemp("clouds", numbered=False), pytestconfig.option.address
    certificate = create_certificate(folder, address)
    async with (
        AzureEmulator(folder / "azure", certificate, SPEEDUP, engine=session_engine) as azure,
        GoogleEmulator(folder / "google", certificate, SPEEDUP, engine=session_engine) as google,
        open_storage(folder, certificate, azure, google) as (blobs, buckets),
        relayed(blobs.endpoint, address) as blobs_endpoint,
        relayed(buckets.endpoint, address) as buckets_endpoint,
        relayed(azure.endpoint, address) as azure_endpoint,
        relayed(google.batch_endpoint, address) as batch_endpoint,
        relayed(google.compute_endpoint, address) as compute_endpoint,
        relayed(google.logging_endpoint, address) as logging_endpoint,
        relayed(google.billing_endpoint, address) as billing_endpoint,
    ):
        env = {
            "POOLKEEPER_CLOUD_SPEEDUP": str(SPEEDUP),
            "POOLKEEPER_AZURE_BATCH_ENDPOINT": azure_endpoint,
            "POOLKEEPER_AZURE_AUTHORITY": azure_endpoint,
            "POOLKEEPER_AZURE_MANAGEMENT_ENDPOINT": azure_endpoint,
            "POOLKEEPER_GOOGLE_BATCH_ENDPOINT": batch_endpoint,
            "POOLKEEPER_GOOGLE_COMPUTE_ENDPOINT": compute_endpoint,
            "POOLKEEPER_GOOGLE_LOGGING_ENDPOINT": logging_endpoint,
            "POOLKEEPER_GOOGLE_BILLING_ENDPOINT": billing_endpoint,
            "POOLKEEPER_AZURE_PRICES_ENDPOINT": azure_endpoint,
            "POOLKEEPER_AZURE_STORAGE_ENDPOINT": blobs_endpoint,
            "POOLKEEPER_GOOGLE_STORAGE_ENDPOINT": buckets_endpoint,
        }
        yield Sandbox(folder, certificate, api, azure, google, blobs, buckets, env)


@pytest.fixture(scope="session")
async def release(api, sandbox, pytestconfig):
    release = Release(pytestconfig.option.context, pytestconfig.option.image, sandbox.env)
    if await release.kubectl("get", "crds", *_CRDS, "--ignore-not-found"):
        pytest.exit("This cluster has poolkeeper's CRDs. The tests install and delete their own: use another.", 1)
    labels = {_TEST_LABEL: "true", "pod-security.kubernetes.io/enforce": "restricted"}
    await api.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
    await release.kubectl("create", "configmap", CERTIFICATES, f"--from-file=ca.crt={sandbox.certificate.cert_file}")
    yield release
    await release.uninstall()
    await release.kubectl("delete", "crds", *_CRDS, "--ignore-not-found", "--timeout=1m")
    await release.kubectl("delete", "namespaces", f"--selector={_TEST_LABEL}", "--timeout=2m")


@pytest.fixture
async def kube(api, sandbox, release, engine):
    """A namespace of its own. Afterwards everything in it must delete cleanly."""
    namespace = Namespace(sandbox, f"{NAMESPACE}-{next(_numbers)}")
    await api.create("/api/v1/namespaces", {"metadata": {"name": namespace.name, "labels": {_TEST_LABEL: "true"}}})
    await sandbox.create_secrets(namespace.name)
    yield namespace
    await namespace.empty()
    for pod in await release.pods():
        log = await release.kubectl("logs", pod)
        print(*(line for line in log.splitlines() if namespace.name in line or "ERROR" in line), sep="\n")
        assert "Traceback" not in log
