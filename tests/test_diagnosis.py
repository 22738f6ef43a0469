import os

import pytest

from commands import small_job
from draftline.errors import Killed, NotReady, RunFailed, ServerFault
from draftline.hidden_states.sources import ChildServer
from draftline.system.known_failures import KNOWN, explain
from draftline.system.logs import LogFollower, error_excerpt, telling_line
from draftline.system.processes import Child

SIGNS = [
    ("ValueError: Hybrid KV cache manager is disabled but failed to convert the KV cache specs", "hybrid"),
    ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
    ("ValueError: The repository contains custom code which must be executed", "trust_remote_code"),
    ("SafetensorError: I/O error: No space left on device (os error 28)", "Free space"),
    ("OSError: [Errno 24] Too many open files", "ulimit -Hn"),
    ("RuntimeError: Error 803: system has unsupported display driver / cuda driver combination", "Reboot"),
    ("RuntimeError: No CUDA GPUs are available", "daemon-reload"),
    ("ValueError: Free memory on device cuda:0 (9.1/95.0 GiB) on startup is less than desired GPU memory", "names it"),
    ("ValueError: (14.20 GiB KV cache is needed, which is larger than the available", "Lower data.max_tokens"),
    ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "train.pack_anchors"),
    ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate", "out of RAM"),
    ("[rank1]:[E ProcessGroupNCCL.cpp:684] [Rank 1] Watchdog caught collective operation timeout", "NCCL_P2P_DISABLE"),
    (NotReady("Late.", details="INFO [pynccl.py:113] vLLM is using nccl==2.28.9"), "NCCL_P2P_DISABLE"),
    (Killed("Worker 2 was killed by SIGKILL."), "dmesg"),
    ("BrokenPipeError: [Errno 32] Broken pipe", "first error in the log"),
]


@pytest.mark.parametrize(("sign", "advice"), [pair for pair in SIGNS if isinstance(pair[0], str)])
def test_a_failure_is_translated_though_buried_under_those_that_it_caused(tmp_path, sign, advice):
    log = tmp_path / "server.log"
    noise = ["INFO loading"] * 50
    lines = [*noise, "ImportError: harmless", f"\x1b[1m(Worker pid=7)\x1b[0m {sign}", *noise, "BrokenPipeError: 32"]
    log.write_text("\n".join(lines) + "\n")
    explained = explain(RunFailed("The server ended with status 1.", details=error_excerpt(log)))
    assert advice in f"{explained.cause} {explained.remedy}"
    assert f"(Worker pid=7) {sign}" in explained.details
    assert explain(explained) is explained


def test_every_known_failure_has_a_sign_and_the_unknown_is_left_as_it_is():
    errors = [RunFailed(sign) if isinstance(sign, str) else sign for sign, _ in SIGNS]
    assert [explain(error).remedy for error in errors] == [failure.remedy for failure in KNOWN]
    for text in ("KeyError: 'a'", "INFO If you run out of memory, lower gpu_memory_utilization", "NCCL version 2.29"):
        assert str(explain(RunFailed(text))) == text


def test_our_own_words_decide_nothing():
    for text in ("The row says: killed by SIGKILL", "The row says: was not ready in time for NCCL"):
        assert explain(RunFailed(text)).remedy is None


def test_a_server_that_answers_500_before_it_dies_is_explained_from_its_log(tmp_path, dense):
    job = small_job(tmp_path, dense)
    job.folder.log("server").parent.mkdir(parents=True)
    job.folder.log("server").write_text("torch.OutOfMemoryError: CUDA out of memory.\n" + "shutting down\n" * 20)
    refused, other = (
        ServerFault("The server at URL answered 500: See stack trace"),
        RunFailed("The loss is not finite."),
    )
    assert explain(ChildServer(job).root_cause(refused)).cause == "A GPU ran out of memory."
    assert ChildServer(job).root_cause(other) is other


def test_a_log_is_followed_in_whole_plain_lines(tmp_path):
    log = tmp_path / "log"
    follower = LogFollower(log)
    assert follower.new_lines() == []
    log.write_bytes(b"10%\r100%\n\nhal")
    assert follower.new_lines() == ["100%", ""]
    log.write_bytes(b"10%\r100%\n\nhalf \xff\n")
    assert follower.new_lines() == ["half \ufffd"]


def test_a_start_that_hangs_is_blamed_on_nccl_only_if_the_log_ends_there():
    log = "From server.log:\n  INFO [pynccl.py:113] vLLM is using nccl==2.28.9"
    assert "Waiting longer will not help" in explain(NotReady("It is late.", details=log)).cause
    loading = NotReady("It is late.", details=f"{log}\n  INFO Loading safetensors checkpoint shards: 40%")
    assert explain(loading) is loading


@pytest.mark.parametrize(
    "errors",
    [
        ["ModuleNotFoundError: No module named 'flashinfer'"],
        ["AssertionError"],
        ["Exception: no kernel"],
        ["KeyError: 'sm_120'", "The above exception was the direct cause of this one:", "ValueError: no kernel"],
    ],
)
def test_vllm_s_cause_is_shown_in_place_of_its_outer_traceback(tmp_path, errors):
    """The lines have the forms that vLLM 0.32 writes when its worker fails to start."""
    log = tmp_path / "server.log"
    log.write_text("(Worker pid=3) ERROR 01-02 03:04:05 [core.py:1] torch.OutOfMemoryError: in an earlier start")
    assert Child("", ["this"], os.environ, log).process.wait() == 0
    causes = [f"(Worker pid=7) ERROR 01-02 03:04:05 [multiproc_executor.py:953] {error}" for error in errors]
    lines = [
        "(APIServer pid=5) WARNING 01-02 03:04:05 [import_utils.py:9] ImportError: an optional kernel",
        "OSError: a library's harmless traceback",
        *causes,
        "(EngineCore pid=6) ERROR 01-02 03:04:05 [core.py:1510] Exception: It failed. See stack trace for root cause.",
        *['  File "vllm/v1/engine/utils.py", line 1431, in wait_for_engine_startup'] * 30,
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "draftline: vLLM ended with status 1.",
    ]
    log.write_text(log.read_text() + "\n".join(lines))
    assert error_excerpt(log).split("\n  ")[1:] == [*(c for c in causes if "above" not in c), "...", lines[-1]]
    assert telling_line(error_excerpt(log)) == errors[0]


@pytest.mark.parametrize("prefix", ["", "[rank0]: ", "(EngineCore pid=6) ERROR 01-02 03:04:05 [core.py:1510] "])
@pytest.mark.parametrize("lines_after", [0, 3, 30])
def test_a_crash_is_told_by_its_exception_and_not_by_the_code_that_raised_it(tmp_path, prefix, lines_after):
    traceback = [
        "Traceback (most recent call last):",
        '  File "kernels.py", line 9, in load',
        "    except ImportError: raise RuntimeError(",
        "RuntimeError: There is no kernel for sm_120.",
    ]
    (log := tmp_path / "log").write_text("\n".join([prefix + line for line in traceback] + ["Closing"] * lines_after))
    assert telling_line(error_excerpt(log)) == "RuntimeError: There is no kernel for sm_120."
    log.write_text("Loading the ErrorHandler\nSegmentation fault\n")
    assert telling_line(error_excerpt(log)) == "Segmentation fault"
