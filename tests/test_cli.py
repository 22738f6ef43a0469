"""The command line's promises: quick refusals, clean endings, and JSON alone where it is asked for."""

import json
import re
import socket
import subprocess
import sys

import pytest

from commands import draftline, write_config, write_rows

# Runs the command line where importing torch, and so loading any model, is impossible.
WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from draftline.cli import main; main()",
]


def without_torch(*arguments):
    return subprocess.run([*WITHOUT_TORCH, *map(str, arguments)], capture_output=True, text=True)


def test_help_needs_no_torch():
    done = without_torch("--help")
    assert done.returncode == 0
    listed = re.findall(r"^[│|] ([a-z-]+)  ", done.stdout, re.M)
    assert {"run", "serve", "train", "prepare", "inspect", "evaluate"} <= set(listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.yaml", "Can't read the config absent.yaml"),
        ("run {config} train.epoch=2", "Did you mean train.epochs?"),
        ("run {config} data.files=[absent.jsonl]", "absent.jsonl: No such file"),
        ("run {config} target.model=./absent", "/absent is not a folder"),
        ("run {config} drafter.causal=[true,false]", "vLLM can't serve this drafter.causal"),
        ("run {config} server.tensor_parallel=2", "the server has 0 usable GPUs"),
        ("run {config} server.port={busy}", "Choose another server.port"),
        ("run {config} run.dir={config}/below", "Choose another run.dir"),
        ("train {config} data.files=[]", "data.files is empty"),
        ("serve {config} server.extra_args=[--a]", "is for vLLM"),
        ("run {config} server.text_extra_args=[--a]", "server.text_extra_args is for vLLM"),
        ("prepare {config} data.files=[sample:absent]", "absent.jsonl: No such file"),
        ("inspect absent.jsonl --target {target}", "absent.jsonl: No such file"),
        ("evaluate {target} --target {target} --prompts sample:code", "is not a DFlash drafter"),
    ],
)
def test_bad_input_ends_with_status_2_before_any_model_loads(tmp_path, dense, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        values = {"config": write_config(tmp_path, dense), "target": dense, "busy": busy.getsockname()[1]}
        done = without_torch(*arguments.format(**values).split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run" / "logs").exists()


def test_a_folder_that_is_not_a_run_s_is_left_alone(tmp_path, dense):
    (tmp_path / "config.yaml").write_text("mine")
    assert (
        "not a run's folder" in draftline("run", write_config(tmp_path, dense), f"run.dir={tmp_path}", status=2).stderr
    )
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_inspect_and_prepare_work_without_torch(tmp_path, dense):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "[red]Q\x1b[2J", "response": "A"}] * 7)
    lines = [
        json.loads(line) for line in without_torch("inspect", rows, "--target", dense, "--json").stdout.splitlines()
    ]
    assert len(lines) == 7
    assert list(lines[0]) == ["input_ids", "loss_mask"]
    assert json.dumps(lines[0]["loss_mask"][-3:]) == "[0, 1, 1]"
    shown = without_torch("inspect", rows, "--target", dense).stdout
    assert shown.count("[red]Q\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧") == 5
    assert "12 conversations gave 12 documents" in without_torch("prepare", write_config(tmp_path, dense)).stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_prepare_regenerates_through_a_server_of_its_own(tmp_path, dense):
    config = write_config(tmp_path, dense, data={"regenerate": True, "max_new_tokens": 5})
    assert "60 of them supervised" in draftline("prepare", config).stdout
