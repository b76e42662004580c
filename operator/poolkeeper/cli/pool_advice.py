"""Gives the commands that mend what `poolkeeper pool check` finds. It runs none of them."""

import re
import shlex
from collections.abc import Iterator
from typing import Literal, NamedTuple

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.google import GoogleSpec
from poolkeeper.jobs.pool import Pool

Step = Literal["Pool", "Login", "Prices", "Storage", "Quota", "Task", "Result", "Logs", "Clean-up"]
_API_IS_OFF = re.compile(r"has not been used|is disabled|SERVICE_DISABLED")
_MAY_NOT_ACT_AS = re.compile(r"act ?as", re.IGNORECASE)
_STORAGE_FAULTS = (Reason.STORAGE_UNUSABLE, Reason.STORAGE_MISSING, Reason.INVALID_CREDENTIALS)


class Caller(NamedTuple):
    """Who calls the cloud for a pool, as far as the pool's Secret tells."""

    # A service account's email or a service principal's id. Empty for the user's own login, or if it is not known.
    name: str = ""
    has_shared_key: bool = False


def advice(step: Step, cause: Cause, pool: Pool, caller: Caller) -> list[str]:
    if cause.reason in (Reason.IDENTITY_NOT_ALLOWED, Reason.SECRET_NOT_FOUND) and pool.traits.boots:
        flag = "--storage-key-file" if pool.spec.azure and step == "Storage" else "--key-file"
        return [f"poolkeeper pool set {pool.name} {flag} FILE"]
    if step == "Prices":
        commands = re.findall(r"run: (gcloud .*)", cause.message)
        return commands or [f"poolkeeper pool set {pool.name} --prices SPOT,DEDICATED"]
    if cause.reason is Reason.INVALID_SPEC and "node.cpu" in cause.message and pool.traits.boots:
        command = f"poolkeeper pool set {pool.name}"
        return [f"{command} --machine-type TYPE  # if its name is mistyped", f"{command} --cpu CORES --memory SIZE"]
    if pool.spec.azure:
        return list(_for_azure(step, cause, pool, pool.spec.azure, caller))
    if pool.spec.google:
        return list(_for_google(step, cause, pool, pool.spec.google, caller))
    return []


def _for_azure(step: Step, cause: Cause, pool: Pool, azure: AzureSpec, caller: Caller) -> Iterator[str]:
    of_account = f"az batch account list -o tsv --query \"[?name=='{azure.account}']"
    if step in ("Storage", "Result", "Logs") and pool.spec.storage and cause.reason in _STORAGE_FAULTS:
        address = pool.spec.storage.address
        if "does not exist" in cause.message:
            yield f"az storage container create --account-name {address.account} --name {address.bucket}"
            return
        yield f"az storage account keys list --account-name {address.account} --query '[0].value' -o tsv > storage.key"
        yield f"poolkeeper pool set {pool.name} --storage-key-file storage.key"
    elif cause.reason is Reason.INVALID_CREDENTIALS and caller.has_shared_key:
        group = f'"$({of_account}.resourceGroup")"'
        yield f"az batch account keys list -n {azure.account} -g {group} --query primary -o tsv > batch.key"
        yield f"poolkeeper pool set {pool.name} --key-file batch.key"
    elif cause.reason is Reason.INVALID_CREDENTIALS and "az login" not in cause.message:
        assignee = shlex.quote(caller.name) if caller.name else '"$(az ad signed-in-user show --query id -o tsv)"'
        role = "'Azure Batch Data Contributor'"
        yield f'az role assignment create --role {role} --assignee {assignee} --scope "$({of_account}.id")"'
    elif cause.reason is Reason.QUOTA_EXCEEDED:
        quota = "Spot vCPUs" if pool.spec.on_spot else "dedicated vCPUs of this VM series"
        yield f"# In the portal, open the Batch account {azure.account}, then Quotas, and ask for more {quota}"
    elif cause.reason is Reason.ALLOCATION_FAILED:
        yield f"poolkeeper pool set {pool.name} --vm-size ANOTHER_SIZE"


def _for_google(step: Step, cause: Cause, pool: Pool, google: GoogleSpec, caller: Caller) -> Iterator[str]:
    member = shlex.quote(f"serviceAccount:{caller.name}") if caller.name else '"user:$(gcloud config get account)"'
    grant = f"gcloud projects add-iam-policy-binding {google.project} --member {member} --role"
    vm_account = shlex.quote(google.service_account or "VM_SERVICE_ACCOUNT")
    if "gcloud " in cause.message and step != "Logs":
        return
    if _API_IS_OFF.search(cause.message):
        apis = "batch.googleapis.com compute.googleapis.com logging.googleapis.com"
        yield f"gcloud services enable {apis} --project {google.project}"
    elif step == "Logs":
        yield f"{grant} roles/logging.viewer"
    elif step in ("Storage", "Result") and pool.spec.storage and cause.reason in _STORAGE_FAULTS:
        bucket = f"gs://{pool.spec.storage.address.bucket}"
        if step == "Storage" and "does not exist" in cause.message:
            yield f"gcloud storage buckets create {bucket} --project {google.project} --location {google.region}"
            return
        user = member if step == "Storage" else f"serviceAccount:{vm_account}"
        yield f"gcloud storage buckets add-iam-policy-binding {bucket} --member {user} --role roles/storage.objectUser"
    elif _MAY_NOT_ACT_AS.search(cause.message):
        role = "roles/iam.serviceAccountUser"
        yield f"gcloud iam service-accounts add-iam-policy-binding {vm_account} --member {member} --role {role}"
    elif cause.reason is Reason.INVALID_CREDENTIALS:
        yield f"{grant} roles/batch.jobsEditor"
    elif cause.reason is Reason.QUOTA_EXCEEDED:
        yield f"# Ask for more at https://console.cloud.google.com/iam-admin/quotas?project={google.project}"
    elif cause.reason is Reason.ALLOCATION_FAILED:
        yield f"poolkeeper pool set {pool.name} --machine-type ANOTHER_TYPE"
    elif step == "Task":
        binding = f"gcloud projects add-iam-policy-binding {google.project} --member serviceAccount:{vm_account} --role"
        yield "# If the VM started but never reported, its account lacks these roles:"
        yield from (f"{binding} {role}" for role in ("roles/batch.agentReporter", "roles/logging.logWriter"))
