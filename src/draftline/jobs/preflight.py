"""These checks are quick, and run before any model is loaded."""

import math
import socket

from packaging.version import Version
from pydantic import ByteSize

from draftline.config import Config
from draftline.errors import BadInput
from draftline.jobs.defaults import unfit_for_fp8
from draftline.jobs.finding import Finding
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.system import machine
from draftline.target.config import Target
from draftline.target.files import tensor_names

OLDEST_VLLM = "0.36"  # draftline's own servers are started and planned as this version needs.
_OLDEST_CPU_VLLM = "0.32"  # The build for CPUs has no later version.


def require(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if not machine.installed(package)]:
        make = {"train": "`make setup`, or ", "vllm": "`make setup-vllm`, or "}.get(extra, "")
        raise BadInput(f"This needs {', '.join(missing)}. Run {make}`pip install '.[{extra}]'` in the project.")


def check_server_machine(config: Config, placement: Placement) -> None:
    require("train", "torch", "accelerate", "fastapi", "uvicorn")
    _check_device(config, placement.server, "server.gpus", "SERVER_GPUS")
    server, wanted = config.server, config.server.tensor_parallel or 1
    check_server_size(server.replicas or 1, wanted, placement.server)
    if server.gpus and placement.server and math.prod(server.split(can_share_a_target=True)) != len(server.gpus):
        raise BadInput(
            f"server.gpus lists more than server.tensor_parallel ({wanted}) times server.replicas uses. "
            "Set one of the two to null, and list a number of GPUs that is a multiple of the other."
        )
    if config.server.engine == "vllm":
        require("vllm", "vllm")
        if "vllm" not in config.run.skip_checks:
            _check_vllm_version()


def _check_vllm_version() -> None:
    installed = Version(str(machine.installed("vllm")))
    oldest = _OLDEST_CPU_VLLM if installed.local == "cpu" else OLDEST_VLLM
    if installed.release < Version(oldest).release:
        raise BadInput(
            f"draftline needs vLLM {oldest} or later, and this is {installed}. Run `make build` or `make setup-vllm`. "
            "To try this version anyway, set run.skip_checks=[vllm]."
        )


def check_server_size(replicas: int, tensor_parallel: int, gpus: tuple[str, ...]) -> None:
    if tensor_parallel > max(1, len(gpus)):
        raise BadInput(
            f"server.tensor_parallel is {tensor_parallel}, and the server has {len(gpus)} usable GPUs. "
            "Lower it; with no GPU, `make demo` runs a small job."
        )
    if gpus and replicas * tensor_parallel > len(gpus):
        raise BadInput(
            f"server.replicas is {replicas}, which takes {replicas * tensor_parallel} GPUs, and the server has "
            f"{len(gpus)}. Lower it, or list more in server.gpus or SERVER_GPUS."
        )


def check_trainer_machine(config: Config, placement: Placement) -> None:
    require("train", "torch", "deepspeed")
    _check_device(config, placement.trainer or placement.server, "train.gpus", "TRAINER_GPUS")
    if (placement.server or placement.trainer) and (workers := config.train.workers or 1) > len(placement.trainer):
        raise BadInput(
            f"train.workers is {workers}, and {len(placement.trainer)} GPUs are left for the trainer. "
            "Lower train.workers or server.tensor_parallel."
        )


def check_engine(job: Job) -> None:
    server = job.server
    for key, is_used in (
        ("extra_args", server.extra_args),
        ("text_extra_args", server.text_extra_args),
        ("tensor_parallel", server.tensor_parallel > 1),
    ):
        if is_used and server.engine == "transformers":
            raise BadInput(f"server.{key} is for vLLM, and the engine is transformers. Set it to null.")
    if job.target.quantization:
        job.target.quantization.check_engine(job.target.name, server.engine)


def check_port(job: Job) -> None:
    if (finding := port_finding(job)).is_failure:
        raise BadInput(str(finding))


def port_finding(job: Job) -> Finding:
    host = job.server.host
    for port in job.ports:
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", error)
            return Finding(f"The server can't listen on {host}:{port}: {reason}.", "Choose another server.port.")
    return Finding(f"The server can listen on {host}:{job.server.port}.")


def check_trainer(job: Job) -> None:
    if job.server.text_only:
        raise BadInput("server.text_only is for a server that only writes responses. Set it to false for training.")
    _check_shared_weights(job.target)
    if job.train.step == "tuned" and job.run.device == "cpu":
        raise BadInput("train.step is tuned, which needs a GPU. Set it to plain.")
    require("boards", *(name for name in ("tensorboard", "wandb") if getattr(job.settings.monitor, name)))
    if job.train.fp8 and job.train.step != "tuned":
        raise BadInput("train.fp8 is part of the tuned step, which needs a GPU. Set it to false.")
    if job.train.fp8 and (unfit := unfit_for_fp8(job.spec)):
        sizes = ", and ".join(f"{name} is {size}" for name, size in unfit.items())
        raise BadInput(f"train.fp8 needs multiples of 16, and {sizes}. Change that size, or set train.fp8=false.")
    quota = job.handoff.quota
    for key, tokens, size in (
        ("data.max_tokens", job.data.max_tokens, job.bytes_per_token),
        ("train.window_tokens", job.train.window_tokens, job.held_bytes_per_token),
    ):
        if (needed := ByteSize(tokens * size)) > quota:
            raise BadInput(
                f"handoff.quota is {quota.human_readable()}, and {key} ({tokens}) alone needs "
                f"{needed.human_readable()} of states. Raise the quota, or lower {key}."
            )
    if quota > (room := ByteSize(machine.capacity(job.handoff.dir))):
        raise BadInput(
            f"handoff.quota is {quota.human_readable()}, but the file system of {job.handoff.dir} holds "
            f"{room.human_readable()}. Lower the quota, or choose another handoff.dir."
        )


def check_logits(job: Job) -> None:
    """Refuses a target whose logits the trainer can't compute. The import takes seconds, so this check is the last."""
    from draftline.target.output import measure_output

    measure_output(job.target)


def _check_shared_weights(target: Target) -> None:
    """Checks that the trainer will be able to read the embedding and the head, which the drafter uses too."""
    if not (names := tensor_names(target.locator)):
        return
    for module in ("embed_tokens", *["lm_head"] * (not target.tied_head)):
        stored = {name.rpartition(".")[2] for name in names if name.split(".")[-2:-1] == [module]} - {"bias"}
        if not stored:
            raise BadInput(f"The weights of {target.name} have no {module}.weight. Check its tie_word_embeddings.")
        if stored != {"weight"} and target.quantization and not target.quantization.is_fp8:
            raise BadInput(
                f"{module} of {target.name} is quantised with {target.quantization}, and the drafter needs it in 16 "
                "bits or FP8. Use a checkpoint that leaves it unquantised."
            )


def _check_device(config: Config, gpus: tuple[str, ...], key: str, variable: str) -> None:
    wants_cuda = config.run.device == "cuda" or (not config.run.device and (config.server.gpus or config.train.gpus))
    visible = machine.visible_gpus() if wants_cuda or gpus else ()
    if wants_cuda and not visible:
        raise BadInput(
            "This job needs a GPU, and none is usable here: check `nvidia-smi` and torch's build. "
            "With no GPU, `make demo` runs a small job."
        )
    if absent := [gpu for gpu in gpus if gpu not in visible]:
        raise BadInput(
            f"{key} names GPU {','.join(absent)}, and this machine offers {','.join(visible)}. "
            f"Correct it, or {variable} in .env."
        )
