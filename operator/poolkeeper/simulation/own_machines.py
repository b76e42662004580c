"""Local and kubernetes pools. Their machines are there anyway, so a job pays only for the share that its tries book."""

from poolkeeper.api.units import Resources
from poolkeeper.jobs.cost import share_of_node
from poolkeeper.simulation.azure import AzureCloud
from poolkeeper.simulation.cloud import Try, TryOutcome, Vm
from poolkeeper.simulation.tasks import PoolScript


class OwnMachines(AzureCloud):
    """Jobs share these nodes as they share an Azure pool's, but nobody pays for a node."""

    def _charge(self, vm: Vm, since: float) -> None:
        pass


class BilledByTry:
    """A `cloud.Script` that adds each try's share of its node's time to the pool's report."""

    def __init__(self, script: PoolScript, node: Resources) -> None:
        self._script = script
        self._node = node
        self._began: dict[Try, tuple[float, Vm]] = {}

    def begin(self, run: Try, vm: Vm, now: float) -> TryOutcome:
        self._began[run] = (now, vm)
        return self._script.begin(run, vm, now)

    def end(self, run: Try, exit_code: int | None, now: float) -> None:
        began, vm = self._began.pop(run)
        seconds = (now - began) * share_of_node(self._script.tasks.request_of(run), self._node)
        if vm.dedicated:
            self._script.report.dedicated_seconds += seconds
        else:
            self._script.report.spot_seconds += seconds
        self._script.end(run, exit_code, now)
