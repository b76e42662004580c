"""What an in-memory cloud would bill, from the lives of its VMs. It shares no code with the operator's account."""

from collections import Counter

from poolkeeper.simulation.azure import AzureCloud
from poolkeeper.simulation.google import GoogleCloud

HOUR = 3600
NODE_CORES = 4
# A spot task of one core costs 1 an hour.
PRICES = {"spot": 4, "dedicated": 12}


class _Billing:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        # By the pool's name, and by the uid of the job that owns the VM.
        self.by_pool, self.by_job = Counter(), Counter()

    def _charge(self, vm, since):
        super()._charge(vm, since)
        amount = (self.now - since) / HOUR * PRICES["dedicated" if vm.dedicated else "spot"]
        pool_name, job_uid = self._owners_of(vm)
        self.by_pool[pool_name] += amount
        self.by_job[job_uid] += amount

    @property
    def bill(self):
        self.catch_up()
        self.settle_bill()
        return self.by_pool.total()


class BillingAzure(_Billing, AzureCloud):
    def _owners_of(self, vm):
        marks = {each["name"]: each["value"] for each in self._pool_of[vm].body["metadata"]}
        return marks["poolkeeper-owner-name"].partition("/")[2], None


class BillingGoogle(_Billing, GoogleCloud):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._wave_of = {}

    def _grow(self, job):
        super()._grow(job)
        self._wave_of |= dict.fromkeys(job.vms, job)

    def _owners_of(self, vm):
        wave = self._wave_of[vm]
        return wave.labels["poolkeeper-pool"], wave.owner.uid


BILLING = {"azure": BillingAzure, "google": BillingGoogle}
