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
    assert all(words in said for words in ("DONE Exported step", "2 prompts"))
    assert {path.name for path in (site / "draftline/runs/monitor/page").iterdir()} >= {"index.html", "page.js"}
    assert list(site.glob("draftline-*.dist-info/licenses/LICENSE"))


def test_the_api_raises_what_the_command_line_would_say(tmp_path, dense):
    with pytest.raises(api.BadInput, match=r"absent\.jsonl: No such file"):
        api.run(api.parse_config(small_config(tmp_path, dense, data={"files": ["absent.jsonl"]})))
    with pytest.raises(api.BadInput, match=r"The shipped ones are .*smollm2-cpu"):
        api.load_config("absent")


def test_looking_at_a_run_imports_nothing_heavy():
    heavy = "{'torch', 'transformers', 'numpy', 'pyarrow', 'httpx', 'yaml', 'psutil', 'pynvml', 'draftline.config'}"
    script = f"import sys, draftline.cli, draftline.commands.status; print({heavy} & sys.modules.keys())"
    script += "; import draftline.runs.monitor.web; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["set()", "False"]


def headings(page):
    return {
        re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        for text in re.findall(r"^#+ (.*)", page.read_text(), re.M)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_s_links_commands_and_targets_exist(page):
    text, commands = page.read_text(), typer.main.get_command(cli.app).commands
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        assert (linked := page.parent / file if file else page).exists(), file
        assert not anchor or anchor in headings(linked), f"{file}#{anchor}"
    for name, rest in re.findall(
        r"(?:^|`|\$ |bin/)draftline ([a-z-]+)([^`#&\n]*)", "\n".join(re.findall(r"```.*?```|`.*?`", text, re.S)), re.M
    ):
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= {flag for its in commands[name].params for flag in its.opts}
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()
    assert set(
        re.findall(r"(?:^|`)make ([a-z-]+)", "\n".join(re.findall(r"```.*?```|`.*?`", text, re.S)), re.M)
    ) <= set(targets)


def test_the_manual_names_the_whole_api_tree_and_every_known_failure():
    assert all(f"`{name}" in (ROOT / "docs/formats.md").read_text() for name in api.__all__)
    tree = (ROOT / "README.md").read_text()
    assert all(f"  {path.parent.name}/ " in tree for path in ROOT.glob("src/draftline/*/__init__.py"))
    troubles = (ROOT / "docs/troubleshooting.md").read_text()
    assert [failure.pattern for failure in KNOWN if not re.search(failure.pattern, troubles)] == []
