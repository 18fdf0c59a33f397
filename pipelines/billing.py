"""States what a pipeline will ask for, and the most that can be billed."""

from scanshard.cloud.accelerators import find_accelerator
from scanshard.competitions.rsna.stage import exam_stage_of
from scanshard.config.cloud import CloudOptions
from scanshard.config.file import Config
from scanshard.pipelines.definition import STEP_RETRIES, fold_folders
from scanshard.support.console import counted


def describe_limits(config: Config, cloud: CloudOptions) -> str:
    models = 0 if config.model else max(len(fold_folders(config)), 1)
    jobs, hours = models * (2 if exam_stage_of(config) else 1) + 1, cloud.timeout_hours
    steps = 3 + 2 * jobs + (models != 1)  # convert, verify and evaluate; two around each job; gather
    step_hours = hours * (1 + STEP_RETRIES)
    machine = find_accelerator(cloud.accelerator).machine["machine_type"]
    terms = ", Spot" * cloud.spot + ", Flex-start" * cloud.flex_start
    lines = [
        f"Each job and each try of a step is stopped after {hours:g} hours. At most, this can be billed:",
        f"  {jobs * hours:,g} hours of {cloud.accelerator} ({machine}{terms}): {counted(jobs, 'job')}",
        f"  {steps * step_hours:,g} hours of machines of up to {cloud.step_cpus} CPUs and {cloud.step_memory_gb} GB: "
        f"{steps} steps, each tried up to {1 + STEP_RETRIES} times",
    ]
    if (
        cloud.dataflow_image
    ):  # convert's and verify's end with their step, but a step that is killed leaves one to time out
        lines.append(
            f"  {2 * 2 * step_hours * cloud.max_workers:,g} hours of Dataflow workers: up to {cloud.max_workers} "
            f"in each job of convert and verify, above {cloud.dataflow_above_gb:g} GB"
        )
    return "\n".join(lines)
