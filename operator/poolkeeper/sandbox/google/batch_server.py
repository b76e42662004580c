"""Serves the Batch API over gRPC."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc
from google.longrunning import operations_pb2

from poolkeeper.sandbox.certificates import LOOPBACK, Certificate
from poolkeeper.sandbox.google.gate import RequestGate
from poolkeeper.sandbox.google.service import BatchService
from poolkeeper.sandbox.google.wire import Message, RpcError, message_class


@asynccontextmanager
async def serve_batch(service: BatchService, gate: RequestGate, certificate: Certificate) -> AsyncIterator[str]:
    methods = {
        "CreateJob": service.create_job,
        "GetJob": service.get_job,
        "ListJobs": service.list_jobs,
        "DeleteJob": service.delete_job,
        "CancelJob": service.cancel_job,
        "GetTask": service.get_task,
        "ListTasks": service.list_tasks,
    }
    batch = {rpc: _handler(gate, rpc, message_class(f"{rpc}Request"), answer) for rpc, answer in methods.items()}
    get_operation = _handler(gate, "GetOperation", operations_pb2.GetOperationRequest, service.get_operation)
    server = grpc.aio.server(
        handlers=[
            grpc.method_handlers_generic_handler("google.cloud.batch.v1.BatchService", batch),
            grpc.method_handlers_generic_handler("google.longrunning.Operations", {"GetOperation": get_operation}),
        ],
        # gRPC's own size limit would answer RESOURCE_EXHAUSTED, which reads as throttling.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)],
    )
    identity = (certificate.key_file.read_bytes(), certificate.cert_file.read_bytes())
    port = server.add_secure_port(f"{LOOPBACK}:0", grpc.ssl_server_credentials([identity]))
    await server.start()
    try:
        yield f"{LOOPBACK}:{port}"
    finally:
        await server.stop(grace=None)


def _handler(gate: RequestGate, rpc: str, request_class: Message, answer: Callable[[Message], Message]) -> object:
    async def handle(request: Message, context: grpc.aio.ServicerContext) -> Message:
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        resource = request.parent if hasattr(request, "parent") else request.name
        try:
            return await gate.admit(rpc, authorization, resource, lambda: answer(request).SerializeToString())
        except RpcError as error:
            await context.abort(error.code, str(error))

    return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=request_class.FromString)
