"""How much of a project's quota is taken to be used by others."""

from poolkeeper.backends.google.quota import PoolQuotaUsage, ProjectQuota
from poolkeeper.backends.google.states import QuotaReading

POLL = 10


def region_with_two_vms_of_ours_and_six_cpus_of_others():
    project = ProjectQuota()
    ours = PoolQuotaUsage("region", "lab")
    project.usages.append(ours)
    ours.reserved["CPUS"] = ours.in_use["CPUS"] = 8
    region = project.region("region")
    region.record_reading({"CPUS": QuotaReading(limit=16, usage=14)}, 0, POLL)
    return region


def free_cpus(region):
    return region.headroom({"CPUS": 1}, {}, 0).nodes


def test_a_vm_that_has_gone_before_its_pool_saw_it_does_not_free_the_quota_of_others():
    region = region_with_two_vms_of_ours_and_six_cpus_of_others()
    region.record_reading({"CPUS": QuotaReading(limit=16, usage=10)}, POLL, POLL)
    assert free_cpus(region) == 2


def test_quota_that_others_have_freed_is_used_after_three_polls():
    region = region_with_two_vms_of_ours_and_six_cpus_of_others()
    for polls in (1, 2, 3):
        region.record_reading({"CPUS": QuotaReading(limit=16, usage=10)}, polls * POLL, POLL)
    assert free_cpus(region) == 6
