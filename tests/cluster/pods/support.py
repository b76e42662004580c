"""What lets tests that were written for processes run in pods."""

import json

from poolkeeper.api import names
from tests.support.cluster import JOB, Namespace, eventually

IMAGE = "ubuntu:24.04"
CONTRACT_LABEL = "poolkeeper.dev/contract-test"
_ADMISSION = "/apis/admissionregistration.k8s.io/v1beta1"


class PodNamespace(Namespace):
    python = "python3"

    async def open(self, labels):
        await super().open()
        await self.kubectl("patch", "namespace", self.name, "--patch", json.dumps({"metadata": {"labels": labels}}))
        await eventually(lambda: self.get("serviceaccounts", "default"))
        return self

    async def create(self, plural, name, spec, owner=None):
        return await super().create(plural, name, {"image": IMAGE} | spec if plural == JOB else spec, owner)

    async def holds_nothing_of_ours(self):
        async def is_clean():
            found = [*await self.list("pods"), *await self.list("configmaps")]
            return not any(names.JOB_UID_LABEL in body["metadata"].get("labels", {}) for body in found)

        await eventually(is_clean)


def contract_policy(shared_folder):
    """In a labelled namespace, pods see the tests' folders, and ask the node for next to nothing.

    The contract books more than a small machine has. The operator's own books are not touched.
    """
    container = "/spec/containers/0"
    volume = f'Object.spec.volumes{{name: "tests", hostPath: Object.spec.volumes.hostPath{{path: "{shared_folder}"}}}}'
    mount = f'Object.spec.containers.volumeMounts{{name: "tests", mountPath: "{shared_folder}"}}'
    task = f'Object.spec.containers{{name: "task", volumeMounts: [{mount}]}}'
    additions = f"Object{{spec: Object.spec{{volumes: [{volume}], containers: [{task}]}}}}"
    shrinking = f'[JSONPatch{{op: "add", path: "{container}/resources", value: Object.spec.containers.resources{{}}}}]'
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {
        "matchConstraints": {"resourceRules": [pods], "namespaceSelector": {"matchLabels": {CONTRACT_LABEL: "true"}}},
        "reinvocationPolicy": "Never",
        "mutations": [
            {"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": additions}},
            {"patchType": "JSONPatch", "jsonPatch": {"expression": shrinking}},
        ],
    }
    metadata = {"name": "contract"}
    return {
        f"{_ADMISSION}/mutatingadmissionpolicies": {"metadata": metadata, "spec": policy},
        f"{_ADMISSION}/mutatingadmissionpolicybindings": {"metadata": metadata, "spec": {"policyName": "contract"}},
    }
