"""The chart, installed with Helm on the sandbox's API server."""

import json
import os
import re
import sys
from pathlib import Path

from poolkeeper.api import names
from poolkeeper.sandbox.service import Service, free_ports
from tests.support.cluster import eventually

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/poolkeeper"
OPERATOR = "system:serviceaccount:poolkeeper:poolkeeper"
DEPLOYMENT = "/apis/apps/v1/namespaces/poolkeeper/deployments/poolkeeper"
POLICY = "ValidatingAdmissionPolicy"


class Release:
    def __init__(self, sandbox, home):
        self.sandbox, self.home, self.replicas = sandbox, home, []

    async def helm(self, *arguments, **values):
        given = ["--values", "-"] if values else []
        folders = {f"HELM_{kind}_HOME": str(self.sandbox.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        argv = ["helm", "--namespace", self.home.name, *arguments, *given]
        return await self.home.run(*argv, stdin=json.dumps(values), env=folders)

    async def install(self, chart=CHART, **values):
        code, output = await self.helm("upgrade", "--install", "--reset-values", "poolkeeper", chart, **values)
        assert code == 0, output
        await eventually(self.serves_every_kind)
        return output

    async def serves_every_kind(self):
        discovered = await self.call(f"/apis/{names.API_VERSION}") or {"resources": []}
        return set(names.PLURALS.values()) <= {resource["name"] for resource in discovered["resources"]}

    async def call(self, path, body=None):
        async with self.sandbox.control_plane.session.request("POST" if body else "GET", path, json=body) as response:
            if response.status == 404:
                return None
            assert response.ok, await response.text()
            return await response.json()

    async def may(self, user, verb, resource, namespace):
        resource, _, subresource = resource.partition("/")
        group = names.GROUP if resource in names.PLURALS.values() else ""
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace}
        review = {"spec": {"user": user, "resourceAttributes": asked}}
        return (await self.call("/apis/authorization.k8s.io/v1/subjectaccessreviews", review))["status"]["allowed"]

    async def as_operator(self, method, path, body=None):
        """A dry run. Returns the refusal, or "" if there is none."""
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"params": {"dryRun": "All"}, "headers": {"Impersonate-User": OPERATOR, "Content-Type": media}}
        data = json.dumps({"dryRun": ["All"]} if method == "DELETE" else body)
        async with self.sandbox.control_plane.session.request(method, path, data=data, **options) as response:
            return "" if response.ok else (await response.json())["message"]

    async def policy_holds(self, namespace):
        """The server takes a moment to load it."""

        async def refuses():
            path = f"/api/v1/namespaces/{namespace}/configmaps"
            return POLICY in await self.as_operator("POST", path, {"metadata": {"name": "probe"}})

        await eventually(refuses, patience=20)

    async def denials(self):
        """By the server's count, since the operator doesn't log every refusal."""
        async with self.sandbox.control_plane.session.get("/metrics") as response:
            counts = re.findall(r'^authorization_attempts_total{result="(.+)"} (\S+)', await response.text(), re.M)
        assert counts
        return sum(float(count) for result, count in counts if result != "allowed")

    async def start_replica(self):
        """With the Deployment's ServiceAccount, arguments and variables. Returns its metrics port."""
        sandbox, pod = self.sandbox, (await self.call(DEPLOYMENT))["spec"]["template"]["spec"]
        (container,), (port,) = pod["containers"], free_ports(1)
        account = f"/api/v1/namespaces/poolkeeper/serviceaccounts/{pod['serviceAccountName']}"
        token = (await self.call(f"{account}/token", {"spec": {}}))["status"]["token"]
        kubeconfig = sandbox.folder / f"kubeconfig-{port}"
        sandbox.control_plane.write_kubeconfig(kubeconfig, token)
        emulators = ("POOLKEEPER_CLOUD_", "POOLKEEPER_AZURE_", "POOLKEEPER_GOOGLE_", "POOLKEEPER_STATE_DIR")
        env = os.environ | {variable["name"]: variable["value"] for variable in container["env"]}
        env |= {name: value for name, value in sandbox.env.items() if name.startswith(emulators)}
        env |= {"POOLKEEPER_METRICS_HOST": "127.0.0.1", "POOLKEEPER_METRICS_PORT": str(port)}
        argv = [sys.executable, "-P", "-m", "poolkeeper", *container["args"]]
        replica = Service(argv, sandbox.folder / f"replica-{port}.log", env | {"KUBECONFIG": str(kubeconfig)})
        self.replicas.append(replica)
        await sandbox.start_operator(replica, port)
        return port

    async def stop_replicas(self):
        """Returns what they logged."""
        replicas, self.replicas = self.replicas, []
        for replica in replicas:
            await replica.stop()
        return "".join(replica.log.read_text() for replica in replicas)
