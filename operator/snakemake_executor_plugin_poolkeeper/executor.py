"""The executor class that Snakemake calls.

Every Snakemake process imports this module while Snakemake is still importing itself. So the rest of the plugin, which
needs Snakemake and a Kubernetes client, is imported only when this executor is chosen.
"""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode

from snakemake_executor_plugin_poolkeeper.settings import ExecutorSettings

if TYPE_CHECKING:
    from snakemake_executor_plugin_poolkeeper.dispatcher import Dispatcher
    from snakemake_executor_plugin_poolkeeper.tasks import TaskMaker

# A finished ArrayJob must not be deleted before the plugin has next read its status.
_SHORTEST_TTL = 60
# Snakemake loads its plugins before it reads the Snakefile.
_INITIAL_VARIABLES = dict(os.environ)


class Executor(RealExecutor):
    """Runs Snakemake's jobs as the tasks of ArrayJobs.

    It is not a RemoteExecutor, because that class polls job by job under a rate limit.
    """

    def __post_init__(self) -> None:
        from snakemake_executor_plugin_poolkeeper import internals, preflight
        from snakemake_executor_plugin_poolkeeper.environment import Environment
        from snakemake_executor_plugin_poolkeeper.tasks import TaskMaker

        workflow: Any = self.workflow
        settings: ExecutorSettings = workflow.executor_settings
        internals.require_accepted_version()
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("poolkeeper can't run a workflow with --immediate-submit. Leave that flag out")
        if settings.ttl < _SHORTEST_TTL:
            raise WorkflowError(f"--poolkeeper-ttl must be at least {_SHORTEST_TTL} seconds")
        # The rate limit protects clusters that get one request for each job. Here it would only cut a fan-out into
        # many ArrayJobs.
        internals.lift_submission_rate_limit(workflow)
        self._dispatcher: Dispatcher | None = None
        site = preflight.prepare(workflow)
        self._site = site
        if site is None:
            return
        internals.limit_cores(workflow, site.node.cores)
        self.logger.info(f"A node of pool {site.pool} has {site.node.cores} cores. More threads are scaled down.")
        self._resource_check = preflight.ResourceCheck(workflow, site)
        self._resource_check.check_planned_jobs()
        self._environment = Environment(workflow, site, _INITIAL_VARIABLES)
        # Fail before any job runs if the variables are too large.
        self._environment.for_tasks()
        self._task_maker = TaskMaker(workflow, site, self._environment)

    def run_jobs(self, jobs: list[Any]) -> None:
        from snakemake_executor_plugin_poolkeeper.dispatcher import Dispatcher

        assert self._site
        jobs = sorted(jobs, key=lambda job: job.jobid if isinstance(job.jobid, int) else 0)
        jobs_by_maker: dict[TaskMaker, list[Any]] = {}
        for job in jobs:
            maker = self._task_maker_for(job)
            maker.resolve_tmpdir(job)
            self.run_job_pre(job)
            jobs_by_maker.setdefault(maker, []).append(job)
        tasks = [task for maker, its_jobs in jobs_by_maker.items() for task in maker.tasks_for(its_jobs)]
        self._resource_check.warn_of_unmapped((task.kind.rule, task.kind.needs) for task in tasks)
        # The dispatcher is made only now, because Snakemake never shuts down an executor that it had no work for.
        if self._dispatcher is None:
            self._dispatcher = Dispatcher(self.workflow, self, self._site, self._environment.masked)
        self._dispatcher.add(tasks)

    def _task_maker_for(self, job: Any) -> "TaskMaker":
        from snakemake_executor_plugin_poolkeeper.needs import names_image

        assert self._site
        if self._site.runs_named_images and names_image(job, self.workflow):
            return self._local_container_task_maker
        return self._task_maker

    @cached_property
    def _local_container_task_maker(self) -> "TaskMaker":
        from snakemake_executor_plugin_poolkeeper.environment import Environment
        from snakemake_executor_plugin_poolkeeper.tasks import TaskMaker

        assert self._site
        workflow: Any = self.workflow
        folders = []
        if workflow.storage_settings.assume_common_workdir:
            folders = [os.getcwd(), str(workflow.workdir_init)]
        site = self._site.in_container(folders)
        return TaskMaker(workflow, site, Environment(workflow, site, _INITIAL_VARIABLES))

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def print_job_error(self, job_info: SubmittedJobInfo, msg: str | None = None, **kwargs: Any) -> None:
        # Snakemake would drop the message of a group job.
        if msg and job_info.job.is_group():
            self.logger.error(msg)
        super().print_job_error(job_info, msg, external_jobid=job_info.external_jobid, **kwargs)

    def shutdown(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()

    def cancel(self) -> None:
        self.shutdown()

    @property
    def cores(self) -> str:
        return "all"

    def get_exec_mode(self) -> ExecMode:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        return self._site.python if self._site else "python"
