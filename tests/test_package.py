"""What a user gets who has no checkout: the wheel, the shipped configs and the Python API. And the manual's claims."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from commands import small_config
from draftline import api, cli
from draftline.system.known_failures import KNOWN
from engine import copy_project, must

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.slow
def test_a_wheel_trains_and_exports_through_the_api_with_its_own_configs_samples_and_page(tmp_path, dense):
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip"]
    must(*pip, "install", "--no-deps", f"--target={site}", copy_project(tmp_path / "project"))
    script = f"""
import sys
from draftline import api
assert api.__file__.startswith({str(site)!r}) and "torch" not in sys.modules
small = ["target.model={dense}", "target.layers=[1,3]", "drafter.vocab_size=300", "data.cache_dir=cache"]
small += ["data.max_samples=6", "data.max_new_tokens=16", "train.passes=2"]
done = api.run(api.load_config("smollm2-cpu", small))
print(done.state, api.export("runs/smollm2-cpu", "out"))
print(api.evaluate(["out"], {str(dense)!r}, ["sample:code"], api.Options(8, 2))[0].prompts, "prompts")
"""
    said = must(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert re.search(r"^DONE Exported step \d+", said, re.M)
    assert "2 prompts" in said.splitlines()
    shipped, source = (root / "draftline/monitor/page" for root in (site, ROOT / "src"))
    files = {path.relative_to(shipped) for path in shipped.rglob("*")}
    assert files == {path.relative_to(source) for path in source.rglob("*")}
    assert {path.name for path in files} >= {"index.html", "page.js", "uPlot.iife.min.js", "LICENSE"}
    assert list(site.glob("draftline-*.dist-info/licenses/LICENSE"))


def test_the_api_raises_what_the_command_line_would_say(tmp_path, dense):
    with pytest.raises(api.BadInput, match=r"absent\.jsonl: No such file"):
        api.run(api.parse_config(small_config(tmp_path, dense, data={"files": ["absent.jsonl"]})))
    with pytest.raises(api.BadInput, match=r"The shipped ones are .*smollm2-cpu"):
        api.load_config("absent")


def test_looking_at_a_run_imports_nothing_heavy():
    heavy = {"torch", "transformers", "numpy", "pyarrow", "httpx", "yaml", "psutil", "pynvml", "draftline.config"}
    heavy |= {"rich", "starlette", "uvicorn"}
    script = f"import sys, draftline.cli, draftline.monitor.status; print({heavy} & sys.modules.keys())"
    script += "; import draftline.monitor.web; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["set()", "False"]


def headings(page):
    return {
        re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        for text in re.findall(r"^#+ (.*)", page.read_text(), re.M)
    }


def code_in(page):
    return "\n".join(re.findall(r"```.*?```|`.*?`", page.read_text(), re.S))


def faults_of(page):
    """Returns each link, command, flag and make target on a page that does not exist."""
    faults, commands = [], typer.main.get_command(cli.app).commands
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        if not linked.exists() or (anchor and anchor not in headings(linked)):
            faults.append(f"{file}#{anchor}")
    for name, rest in re.findall(r"(?:^|`|\$ |bin/)draftline ([a-z][a-z-]*)([^`#&\n]*)", code_in(page), re.M):
        if name not in commands:
            faults.append(name)
            continue
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        faults += [flag for flag in re.findall(r" (--[\w-]+)", rest) if flag not in flags]
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()
    return faults + [name for name in re.findall(r"(?:^|`)make ([\w-]+)", code_in(page), re.M) if name not in targets]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_s_links_commands_and_targets_exist(page):
    assert faults_of(page) == []


def test_a_wrong_link_command_flag_or_target_is_noticed(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A title\n[right](#a-title), [wrong](#a), [wrong](absent.md)\n"
        "`draftline run --detach`, `draftline ru`, `draftline run --detach2`, `make test`, `make test2`"
    )
    assert faults_of(page) == ["#a", "absent.md#", "ru", "--detach2", "test2"]


def test_the_manual_s_table_of_the_api_names_all_of_it_and_each_function_has_a_row():
    section = (ROOT / "docs/api.md").read_text()
    assert set(api.__all__) <= set(re.findall(r"`(\w+)[`(]", section))
    first_column = " ".join(re.findall(r"^\|(.*?)\|", section, re.M))
    assert set(re.findall(r"`(\w+)\(", first_column)) == {name for name in api.__all__ if name.islower()}


def test_the_manual_s_tree_has_exactly_the_package_s_folders():
    tree = (ROOT / "docs/architecture.md").read_text().partition("\nsrc/draftline/\n")[2].partition("```")[0]
    folders = {path.parent.name for path in ROOT.glob("src/draftline/*/__init__.py")}
    assert set(re.findall(r"^  (\w+)/ ", tree, re.M)) == folders != set()


def test_the_manual_names_every_known_failure():
    troubles = (ROOT / "docs/troubleshooting.md").read_text()
    signs = [failure.pattern or "killed by SIGKILL" for failure in KNOWN]
    assert [sign for sign in signs if not re.search(sign, troubles, re.M)] == []
