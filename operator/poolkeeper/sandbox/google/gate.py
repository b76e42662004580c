"""What every call passes through: counting, authentication, rate limits and injected faults."""

import asyncio
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.identity import ServiceAccount
from poolkeeper.sandbox.google.names import project_number
from poolkeeper.sandbox.google.wire import RpcError

Fault = Literal["throttle", "error", "hang", "lose_reply"]
Reply = TypeVar("Reply")
MUTATIONS = ("CreateJob", "DeleteJob", "CancelJob")
COMPUTE_READS = ("GetRegion", "GetProject", "ListMachineTypes", "ListInstances")
LOG_READ = "ListLogEntries"
PRICE_READ = "ListSkus"
RPCS = (*MUTATIONS, "GetJob", "ListJobs", "GetTask", "ListTasks", "GetOperation", *COMPUTE_READS, LOG_READ, PRICE_READ)


class RequestGate:
    """Counts and authenticates each call, and then answers it, throttles it or fails it with an injected fault."""

    def __init__(self, emulator_state: EmulatorState, account: ServiceAccount) -> None:
        self._emulator_state = emulator_state
        self._account = account
        self._planned: defaultdict[str, deque[Fault]] = defaultdict(deque)
        self._recent: defaultdict[tuple[str, ...], deque[float]] = defaultdict(deque)
        self._random = random.Random(0)
        self.calls: Counter[str] = Counter()

    def reset(self) -> None:
        self._planned.clear()
        self._recent.clear()
        self._random.seed(0)
        self.calls.clear()

    def fail_next(self, rpc: str, fault: Fault, times: int) -> None:
        if rpc not in RPCS or fault not in get_args(Fault):
            raise ValueError(f"choose an RPC from {RPCS} and a fault from {get_args(Fault)}")
        self._planned[rpc].extend([fault] * times)

    async def admit(self, rpc: str, authorization: str, resource: str, answer: Callable[[], Reply]) -> Reply:
        self.calls[rpc] += 1
        if rpc in COMPUTE_READS:
            api = "compute"
        elif rpc == LOG_READ:
            api = "logging"
        elif rpc == PRICE_READ:
            api = "cloudbilling"
        else:
            api = "batch"
        if not self._account.accepts(authorization, api):
            raise RpcError("UNAUTHENTICATED", "Request had invalid authentication credentials.")
        fault = self._next_fault(rpc)
        if fault == "throttle" or (api in ("batch", "logging") and not self._is_within_rate(rpc, resource)):
            raise RpcError("RESOURCE_EXHAUSTED", f"Quota exceeded for requests per minute of {api}.googleapis.com.")
        if fault == "hang":
            await asyncio.Event().wait()  # until the client gives up
        if fault != "error":
            reply = answer()
            if fault is None:
                return reply
        raise RpcError("UNAVAILABLE", "The service is currently unavailable.")

    def _next_fault(self, rpc: str) -> Fault | None:
        if self._planned[rpc]:
            return self._planned[rpc].popleft()
        behaviour = self._emulator_state.behaviour
        rates: dict[Fault, float] = {
            "throttle": behaviour.throttle_rate,
            "error": behaviour.error_rate,
            "hang": behaviour.hang_rate,
            "lose_reply": behaviour.lose_reply_rate,
        }
        return next((fault for fault, rate in rates.items() if rate and self._random.random() < rate), None)

    def _is_within_rate(self, rpc: str, resource: str) -> bool:
        behaviour = self._emulator_state.behaviour
        now = time.monotonic()
        parts = resource.split("/")
        if rpc == LOG_READ:
            kind = "logs"
            limit = behaviour.log_reads_per_minute
            minute = self._emulator_state.real_seconds(60)
        elif rpc in MUTATIONS:
            kind = "mutations"
            limit = behaviour.mutations_per_minute
            minute = 60
        else:
            kind = "reads"
            limit = behaviour.reads_per_minute
            minute = 60
        # Calls are counted for each project and location in `projects/P/locations/L/...`.
        recent = self._recent[kind, *map(project_number, parts[1:2]), *parts[3:4]]
        while recent and recent[0] < now - minute:
            recent.popleft()
        if len(recent) >= limit:
            return False
        recent.append(now)
        return True
