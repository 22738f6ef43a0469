"""What `pip install draftline` with no extras can do, and what it says about the rest."""

import json
import re
import shutil
import subprocess
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import httpx
import pytest
import typer.main
from packaging.requirements import Requirement
from transformers import AutoConfig

import targets
from commands import background, draftline, wait_until, write_config
from draftline import cli
from draftline.drafter.architectures import ARCHITECTURES
from draftline.runs.folder import RunFolder
from draftline.system.machine import free_port

ROOT = Path(__file__).parents[1]
PROMISED = {"configs", "status", "monitor", "logs", "stop", "inspect", "prepare", "plan", "compare"}
FOR_A_SERVER = {"swap", "tune"}
NODE = ["--gpu", "RTX PRO 6000", "--gpus", "8"]


def distributions_for(requirements, extras=()):
    """Yields each installed distribution that pip would bring for these requirements."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (distribution := metadata.distribution(requirement.name))
            yield from distributions_for(distribution.requires or (), requirement.extras)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The interpreter of a new environment, which has links to the project and its base dependencies, and no more."""
    venv.create(folder := tmp_path_factory.mktemp("plain"), symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for distribution in {found.name: found for found in distributions_for(dependencies)}.values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(distribution.locate_file(name))
    (site / "draftline.pth").write_text(str(ROOT / "src"))
    return folder / "bin/python"


@pytest.fixture
def plain(python, tmp_path):
    """Runs a command there."""

    def run(*arguments, status=0):
        done = subprocess.run(
            [python, "-I", "-m", "draftline", *arguments], capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="module", params=ARCHITECTURES)
def run(request, tmp_path_factory, dense):
    """A run that the full install has trained, with enough steps for a plan."""
    folder, drafter = tmp_path_factory.mktemp(request.param), {"architecture": request.param}
    draftline("run", write_config(folder, dense, drafter=drafter, train={"batch_tokens": 250, "passes": 4}))
    return folder / "run"


def test_the_environment_lacks_every_package_of_the_extras(python):
    names = ["draftline", "transformers", "torch", "accelerate", "datasets", "fastapi", "matplotlib", "pytest"]
    script = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert subprocess.check_output([python, "-I", "-c", script], text=True).split() == names[:2]


def test_the_manual_promises_these_commands():
    row = re.search(r"^\| none \|.*", (ROOT / "docs/running.md").read_text(), re.M)[0]
    assert set(re.findall(r"`([\w-]+)`", row)) == PROMISED


def test_the_shipped_configs_are_listed_and_data_is_inspected(plain, dense):
    assert "qwen3.6-27b" in plain("configs").stdout
    arguments = ["inspect", "sample:code", "--target", dense, "--limit=2", "--json"]
    assert plain(*arguments).stdout == draftline(*arguments).stdout != ""


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_reference_job_is_planned_for_a_named_card(plain, dense, architecture):
    small = [f"target.model={dense}", "target.layers=null", "drafter.mask_token_id=null", "drafter.init=null"]
    arguments = ["plan", "qwen3.6-27b", *small, "data.max_tokens=256", f"drafter.architecture={architecture}", *NODE]
    assert "SERVER_GPUS=" in plain(*arguments).stdout


def test_a_mixture_of_experts_is_planned(plain, tmp_path):
    AutoConfig.for_model("llama4_text", num_local_experts=128, interleave_moe_layer_step=2).save_pretrained(tmp_path)
    targets.edit_config(tmp_path, quantization_config={"quant_method": "fp8"})  # Its 400 GB fit on eight cards.
    overrides = [f"target.model={tmp_path}", "target.layers=null", "drafter.mask_token_id=0", "drafter.init=null"]
    assert "it takes" in plain("plan", "qwen3.6-27b", *overrides, *NODE).stdout


def test_the_api_plans(python, tmp_path, dense):
    config = write_config(tmp_path, dense, run={"device": None}, drafter={"architecture": "dflash2"})
    script = f"from draftline import api; print(*api.plan({str(config)!r}, gpu='H100', gpus=2))"
    expected = json.loads(draftline("plan", config, "--gpu=H100", "--gpus=2", "--json").stdout)
    assert subprocess.check_output([python, "-I", "-c", script], text=True).split() == list(expected)


@pytest.mark.slow
def test_a_finished_run_is_looked_at_compared_and_planned_from(plain, run, tmp_path):
    assert json.loads(plain("status", run, "--json").stdout)["state"] == "DONE"
    assert "held out acceptance length" in plain("status", run).stdout
    assert "These speeds are" in plain("logs", run).stdout
    assert plain("stop", run).stdout == draftline("stop", run).stdout != ""
    other = shutil.copytree(run, tmp_path / "other")
    assert "The curves were not drawn. This needs matplotlib." in plain("compare", run, other).stdout
    assert "as configured" in plain("plan", run.with_name("job.yaml"), "--from", run).stdout


@pytest.mark.slow
def test_the_monitor_serves_a_finished_run(python, run, tmp_path):
    with background([python, "-I", "-m", "draftline", "monitor", run, "--port=0"], log := tmp_path / "log") as monitor:
        wait_until(lambda: "http://" in log.read_text(), monitor, log)
        url = re.search(r"http://[\d.]+:\d+", log.read_text())[0]
        assert "<title>" in httpx.get(url, trust_env=False).text
        assert "draftline_" in httpx.get(f"{url}/metrics", trust_env=False).text


@pytest.mark.slow
@pytest.mark.parametrize("start", ["drafter", "checkpoint"])
def test_a_warm_start_is_planned_and_prepared(plain, run, tmp_path, dense, start):
    init = run / "drafter" if start == "drafter" else RunFolder(run).checkpoints()[-1]
    config = write_config(tmp_path, dense, run={"device": None}, drafter={"init": str(init)})
    assert "SERVER_GPUS=" in plain("plan", config, *NODE).stdout
    assert Path(json.loads(plain("prepare", config, "--json").stdout)["folder"]).is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("run", ["dflash2"], indirect=True)
@pytest.mark.parametrize("command", sorted(typer.main.get_command(cli.app).commands.keys() - PROMISED - FOR_A_SERVER))
def test_every_other_command_names_the_extra_that_it_needs(plain, run, tmp_path, dense, command):
    bench = {"drafters": [str(run / "drafter")], "prompts": ["sample:code"]}
    config = write_config(tmp_path, dense, bench=bench, handoff={"offline": "states"} if command == "extract" else {})
    arguments = {
        "continue": [run, tmp_path / "next"],
        "evaluate": [run, "--target", dense, "--prompts", "sample:code"],
        "export": [run, tmp_path / "out"],
    }.get(command, [config])
    assert re.search(r"This needs .*pip install", plain(command, *arguments, status=2).stderr)


@pytest.mark.parametrize("run", ["dflash2"], indirect=True)
def test_the_commands_for_a_served_model_get_as_far_as_its_server(plain, run, tmp_path, dense):
    url = f"http://127.0.0.1:{free_port()}"
    for arguments in (["swap", run], ["status"], ["tune", write_config(tmp_path, dense), "--traffic", tmp_path]):
        said = plain(*arguments, "--url", url, status=1).stderr
        assert url in said and "Traceback" not in said


def test_preparing_with_regeneration_names_the_extra_that_it_needs(plain, tmp_path, dense):
    config = write_config(tmp_path, dense, data={"regenerate": True})
    assert re.search(r"This needs torch.*pip install", plain("prepare", config, status=2).stderr)
