"""States what a pipeline will ask for, and the most that can be billed."""

from scanshard.pipelines.accelerators import find_accelerator
from scanshard.pipelines.definition import STEP_RETRIES, fold_folders
from scanshard.pipelines.jobs import beam_values, peered_network
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import Config
from scanshard.support.messages import counted
from scanshard.training.exam_plan import exam_stage_of


def describe_limits(config: Config, cloud: CloudOptions) -> str:
    models = max(len(fold_folders(config)), 1) if config.trains else 0
    jobs = models * (2 if exam_stage_of(config) else 1) + bool(config.embed) + (not config.only_embeds)
    hours = cloud.timeout_hours
    steps = 3 + 2 * jobs + (models != 1)  # convert, verify and evaluate; two around each job; gather
    step_hours = hours * (1 + STEP_RETRIES)
    machine = find_accelerator(cloud.accelerator).machine["machine_type"]
    terms = (", Spot" if cloud.spot else "") + (", Flex-start" if cloud.flex_start else "")
    lines = [
        f"Each job and each try of a step is stopped after {_amount(hours)} hours. At most, this can be billed:",
        f"  {_amount(jobs * hours)} hours of {cloud.accelerator} ({machine}{terms}): {counted(jobs, 'job')}, "
        "each watched by Google's launcher on a small machine",
        f"  {_amount(steps * step_hours)} hours of machines of up to {cloud.step_cpus} CPUs and "
        f"{cloud.step_memory_gb} GB: {steps} steps, each tried up to {1 + STEP_RETRIES} times",
    ]
    own = beam_values(config.convert.beam_options)
    if cloud.dataflow_image:
        workers = max(int(own.get("max_num_workers", 0)), cloud.max_workers)
        # Two steps start Dataflow jobs. A job ends with its step, but a step that is killed leaves one to time out.
        lines.append(
            f"  {_amount(2 * 2 * step_hours * workers)} hours of Dataflow workers: up to {workers:,} "
            f"in each job of convert and verify, above {cloud.dataflow_above_gb:g} GB, on "
            + (own.get("machine_type") or own.get("worker_machine_type") or "Dataflow's default machine")
        )
    elif "runner" in own:
        lines.append(f"  and whatever {own['runner']} bills, which beam_options start outside these limits")
    if cloud.network or cloud.subnetwork:
        place = peered_network(cloud) or "Google's own network, since cloud.network is no peered network's full name"
        lines.append(f"The steps and jobs run in {place}.")
    return "\n".join(lines)


def _amount(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:g}"
