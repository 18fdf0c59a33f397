"""Decides, on a CPU, whether a cloud job has anything to do."""


def check_job(job: str, after: str, error_file: str = "") -> str:
    import scanshard

    with scanshard.reporting_errors(error_file):
        return "yes" if scanshard.job_is_needed(job) else "no"
