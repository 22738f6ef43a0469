"""Writes a snapshot in Prometheus' text format. Values that are not known are left out."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from draftline.monitor.snapshot import Snapshot
from draftline.runs.status import State


def exposition(snapshot: Snapshot) -> bytes:
    status, rates, registry = snapshot.status, snapshot.rates, CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="draftline", registry=registry)

    states = gauge("state", "1 for the state that the run is in", "state")
    for state in State:
        states.labels(state.value).set(state == status.state)
    for name, meaning, value in (
        ("step", "Optimizer steps taken", status.step),
        ("steps", "Optimizer steps in the whole run", status.steps),
        ("loss", "The loss of the last step", status.loss),
        ("acceptance_length", "Acceptance length on the held-out documents", status.acceptance_length),
        ("best_acceptance_length", "That of the best checkpoint", snapshot.best and snapshot.best.acceptance_length),
        ("left_seconds", "Time left in this stage at the recent rate", snapshot.seconds_left),
        ("updated_timestamp_seconds", "When the run last updated its status", status.updated),
        ("skipped_documents", "Documents skipped since the latest start", status.skipped_documents),
        ("skipped_steps", "Steps skipped in the whole run", status.skipped_steps),
        ("server_tokens_per_second", "Server throughput while it has work", rates and rates.server),
        ("trainer_tokens_per_second", "Trainer throughput, counting every pass", rates and rates.trainer),
        ("trainer_waiting_ratio", "The share of time that the trainer waits for states", rates and rates.waiting),
        ("volume_bytes", "The size of the hidden states on the volume", snapshot.volume_bytes),
        ("volume_quota_bytes", "The value of handoff.quota", snapshot.quota_bytes),
    ):
        if isinstance(value, int | float):
            gauge(name, meaning).set(value)
    for name, field in (
        ("memory_used_bytes", "used_bytes"),
        ("memory_total_bytes", "total_bytes"),
        ("load_ratio", "load"),
    ):
        by_gpu = gauge(f"gpu_{name}", "A reading from NVML, for each GPU", "gpu")
        for gpu in snapshot.gpus:
            if (reading := getattr(gpu, field)) is not None:
                by_gpu.labels(gpu.label).set(reading)
    return generate_latest(registry)
