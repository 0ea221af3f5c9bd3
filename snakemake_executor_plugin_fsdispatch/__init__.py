"""`snakemake --executor fsdispatch` runs each of Snakemake's jobs as a task of one graph.

Snakemake finds its plugins by the names of top-level packages, so this one lies beside fsdispatch.
"""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import fsdispatch

POLL_SECONDS = 0.1
ERROR_LINES = 30


def _help(text: str) -> dict[str, object]:
    return {"help": text, "type": str}


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """Snakemake makes an option of each field, such as `--fsdispatch-flags`."""

    flags: str | None = field(
        default=None,
        metadata=_help("The farm. Default: $FSDISPATCH_FLAGS, ./flags or /mnt/shared/flags."),
    )
    key_file: str | None = field(
        default=None,
        metadata=_help("The farm's key, if it has one. Default: $FSDISPATCH_KEY_FILE."),
    )
    setup: str = field(
        default="", metadata=_help("Run this once on each slave, as in 'module load bwa'.")
    )
    slots: int = field(
        default=0, metadata={"help": "Cores of this machine that run jobs too. Default: none."}
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # `fsdispatch show` prints the command.
    auto_deploy_default_storage_provider=False,
)


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("fsdispatch needs Snakemake to stay. Leave out --immediate-submit.")
        settings = self.executor_settings or ExecutorSettings()
        try:
            self._farm = fsdispatch.Farm(settings.flags, key_file=settings.key_file)
            self._graph = self._farm.graph(
                os.path.basename(self.snakefile),
                slots=settings.slots,
                setup=settings.setup,
                env=self.envvars(),
            )
        except (fsdispatch.FarmError, ValueError) as error:
            raise WorkflowError(str(error)) from None
        self.logger.info(f"This is job {self._graph.id} of the farm in {self._farm.path}.")

    def run_job(self, job: JobExecutorInterface) -> None:
        wildcards = {} if job.is_group() else job.wildcards_dict
        task = self._graph.add(
            self.format_job_exec(job),
            name=" ".join([job.name, *(f"{key}={value}" for key, value in wildcards.items())]),
            cpus=max(1, job.threads),
            memory_mb=int(_amount(job, "mem_mb")),
            gpus=_amount(job, "gpu"),
        )
        self.report_job_submission(SubmittedJobInfo(job, task.id, {"task": task}))

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        # A look at the farm is cheap, so Snakemake's pause between checks would only waste time.
        self.next_seconds_between_status_checks = POLL_SECONDS
        if not active_jobs:
            return
        with suppress(TimeoutError):
            self._graph.wait(POLL_SECONDS)  # It warns if no slave can run the tasks.
        counts = self._graph.counts
        has_news = counts.waiting + counts.running < len(active_jobs)
        for info in active_jobs:
            task: fsdispatch.Task = info.aux["task"]
            state = task.state if has_news else "running"
            if state in ("waiting", "running"):
                yield info
            elif state == "done":
                self.report_job_success(info)
            else:
                self.report_job_error(info, msg=_why_failed(task.result()))

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        self._graph.cancel()  # `active_jobs` lacks those that are being checked just now.

    def shutdown(self) -> None:
        super().shutdown()
        with self._farm:
            self._graph.cancel()  # Nothing would take the results of a task that is left.
            self._graph.close()


def _amount(job: JobExecutorInterface, resource: str) -> float:
    """Return 0 for a resource that is not given, or that Snakemake could not work out."""
    amount = job.resources.get(resource)
    return amount if isinstance(amount, int | float) else 0


def _why_failed(result: "fsdispatch.Result") -> str:
    lines = result.stderr.decode(errors="replace").splitlines()[-ERROR_LINES:]
    head = f"Task {result.task} {'failed: ' + result.reason if result.reason else 'was cancelled'}"
    return "\n".join([head, *lines, f"`fsdispatch show {result.task}` has all its output. "])
