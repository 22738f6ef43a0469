"""Says whether the target itself has written the responses in prepared data."""

from contextlib import suppress
from pathlib import Path

from draftline.data.report import Report
from draftline.data.traffic import RECORDED
from draftline.jobs.job import Job
from draftline.jobs.writer import generation_settings, writer_of
from draftline.target import files


def is_known_as_own(job: Job, prepared: Path) -> bool:
    """Returns whether every row in a folder of prepared data says that this job's target and settings wrote it."""
    ours = writer_of(generation_settings(job))
    if job.handoff.offline and files.read_json(str(job.handoff.offline), "draftline.json").get("writer") == ours:
        return True
    with suppress(OSError, ValueError):  # A run can go on without its data's report.
        report = Report.model_validate_json((prepared / "report.json").read_bytes())
        if writers := {writer for source in report.sources for writer in source.writers}:
            return writers <= {ours, RECORDED}
    return job.data.regenerate
