"""The one serve line: how it is chosen from a benchmark or a verdict, and its parsers."""

import json
import shutil
from importlib import metadata

import pytest
from markdown_it import MarkdownIt

import targets
from commands import draftline, small_config, small_job
from drafters import FULL, save_random_drafter
from draftline.config import load_config, parse_config
from draftline.drafter.estimate import Estimate
from draftline.errors import BadInput
from draftline.evaluation.verdict import SetComparison, Verdict
from draftline.launch.summary import summary
from draftline.publishing.export import export
from draftline.runs.metrics import length_keys
from draftline.runs.status import State
from draftline.serving.adviser import advice_on_run
from draftline.serving.bench import line_to_try
from draftline.serving.options import Arm, Choice, Option
from draftline.serving.parsers import REASONING_PARSERS, TOOL_PARSERS, parser_flags
from draftline.serving.report import BestLine, Report, Row
from draftline.serving.serve_drafter import plan_serving

LOADS = (1, 8, 32)


def option(arm, *rates):
    return Option(arm=arm, tokens_per_second=dict(zip(LOADS, rates, strict=True)))


def measured(method="greedy", **by_tokens):
    """Takes the speed-ups at 1, 8 and 32 requests, as in `k3=(1.5, 1.4, 1.2)`."""
    return [option(Arm("dflash", int(name[1:]), "d", method), *rates) for name, rates in by_tokens.items()]


NONE = option(Arm("none"), 1, 1, 1)


def row(**changes):
    healthy = {"queued_share": 0, "preemptions": 0, "failed_requests": 0}
    return Row(**dict.fromkeys(Row.model_fields, 1) | {"arm": "d"} | healthy | changes)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        (measured(k3=(1.5, 1.4, 1.2), k15=(2.0, 1.3, 0.8)), [15, 3, 3, 3, 3, 3, 3]),
        (measured(k3=(1.5, 0.99, 0.7), k15=(2.0, 0.9, 0.5)), [15, 0, 0, 0, 0, 0, 0]),
        (measured(k3=(0.9, 1.3, 0.95), k15=(0.95, 1.6, 0.9)), [0, 15, 15, 0, 0, 0, 0]),
    ],
)
def test_vllm_reads_the_schedule_as_the_best_length_for_each_load(tmp_path, dense, options, tokens):
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    arm = line_to_try(small_job(tmp_path, dense), [NONE, *options])
    lookup = build_dynamic_sd_schedule_lookup(list(arm.schedule), 256, arm.tokens)
    assert [lookup[batch] for batch in (1, 2, 8, 9, 32, 33, 256)] == tokens
    assert all(any(first <= load <= last for load in LOADS) for first, last, _ in arm.schedule)  # Each is measured.


def test_a_hybrid_s_line_keeps_to_replayssm_and_never_stops_drafting(tmp_path, hybrid):
    options = measured(k3=(2.0, 1.8, 0.9), k7=(2.8, 2.2, 0.8), k15=(3.4, 1.9, 0.3))
    assert line_to_try(small_job(tmp_path, hybrid), [NONE, *options]).schedule == ((1, 8, 7), (9, 32, 3))


def test_the_faster_way_of_drafting_is_taken(tmp_path, dense):
    options = measured(k3=(1.5, 1.2, 1.1)) + measured("probabilistic", k3=(1.4, 1.4, 1.2), k7=(1.5, 1.3, 1))
    assert line_to_try(small_job(tmp_path, dense), [NONE, *options]).options == {
        "draft_sample_method": "probabilistic",
        "num_speculative_tokens_per_batch_size": ((1, 1, 7), (2, 32, 3)),
    }


@pytest.mark.parametrize(("line", "tokens"), [((1.9, 1.6, 0.8), 7), ((1.9, 1.6, 1.1), 16), ((1.9, 1.42, 1.05), 7)])
def test_a_line_that_follows_the_load_must_clearly_beat_a_fixed_length(line, tokens):
    following = option(Arm("dflash", 16, "d", schedule=((1, 8, 16), (9, 32, 3))), *line)
    fixed = measured(k3=(1.3, 1.2, 1.1), k7=(1.9, 1.4, 1.04), k16=(2.6, 1.6, 0.7))
    assert Choice.among([NONE, following, *fixed], is_measured=True).arm(with_drafter=True).tokens == tokens


@pytest.mark.parametrize(
    ("drafter", "mtp", "served", "pays_at"),
    [
        ((2.8, 2.2, 1.48), (2, 1.8, 1.5), "dflash", (1, 8)),
        ((2.8, 2.2, 1.4), (2, 1.8, 1.5), "mtp", (1, 8)),
        ((2, 1.8, 1.51), (2, 1.8, 1.5), "mtp", ()),
        ((1.5, 1.2, 0.77), (1.2, 1, 0.8), "none", (1, 8)),
        ((1.5, 1.2, 1), (1.2, 1, 0.8), "dflash", (1, 8)),
    ],
)
def test_what_is_served_is_clearly_slower_at_no_load(drafter, mtp, served, pays_at):
    choice = Choice.among([NONE, option(Arm("mtp", 3), *mtp), *measured(k7=drafter)], is_measured=True)
    assert (choice.arm(choice.is_faster).method, choice.pays_at) == (served, pays_at)


@pytest.mark.parametrize(
    ("changes", "warns"), [({"queued_share": 0.05}, False), ({"queued_share": 0.4}, True), ({"preemptions": 2}, True)]
)
def test_requests_that_waited_for_kv_memory_are_reported(changes, warns):
    assert ("KV cache is too small" in Report(target="t", setting="", rows=[row(**changes)]).table()) == warns


def finished_run(folder, model, lengths=(1.8, 2.4, 2.9), ratio=(2.5, 3.0), **sections):
    job = small_job(folder, model, **sections)
    save_random_drafter(job.folder.drafter, job.target, layers=(FULL, FULL))
    job.folder.write_config(job.settings, job.chosen)
    job.folder.metrics.append(step=4, acceptance_length=lengths[-1], **length_keys(lengths))
    score = Estimate(lengths[-1], None)
    scores = SetComparison(conversations=40, start=score, best=score, ratio=Estimate(ratio[0], ratio))
    Verdict.of(4, True, scores, {}).write(job.folder.verdict)
    job.folder.status.update(state=State.DONE, verdict=scores.outcome)
    return job


def save_bench(job, name, *speed_ups):
    rows = [row(arm="no speculation", speculative_tokens=0, concurrency=load, tokens_per_second=100) for load in LOADS]
    for load, speed_up in zip(LOADS, speed_ups, strict=True):
        figures = {"speculative_tokens": 2, "concurrency": load, "tokens_per_second": 100 * speed_up}
        rows.append(row(arm=str(job.folder.drafter), **figures))
    (job.folder.bench / name).mkdir(parents=True)
    Report(target="t", setting="", rows=rows).write(job.folder.bench / name)


@pytest.mark.vllm
def test_the_run_its_status_its_card_and_its_server_give_one_line(tmp_path, dense):
    job = finished_run(tmp_path, dense)
    advice_on_run(job.folder).write(job.folder)
    status = json.loads(draftline("status", job.folder.path, "--json").stdout)
    _, advice = plan_serving(load_config(job.folder.config))
    assert (status["drafter"], status["serve_args"]) == (str(job.folder.drafter), [*advice.line.arguments])
    assert status["serving_basis"] == "modelled"
    assert str(advice.line) in "\n".join(summary(job, Verdict.read(job.folder.verdict)))
    export(job.folder.path, tmp_path / "out")
    public = str(advice.line).replace(str(job.folder.drafter), "THIS_DRAFTER").replace(str(dense), dense.name)
    assert public in (tmp_path / "out/README.md").read_text()

    moved = shutil.move(job.folder.path, tmp_path / "moved")
    assert f"{moved}/drafter" in " ".join(json.loads(draftline("status", moved, "--json").stdout)["serve_args"])


@pytest.mark.vllm
def test_serving_follows_the_newest_benchmark_at_the_load_that_is_asked_for(tmp_path, dense):
    job = finished_run(tmp_path, dense)

    def advice(**bench):
        return plan_serving(parse_config(small_config(tmp_path, dense, bench=bench)))[1]

    assert (advice().basis, advice().arm.tokens) == ("modelled", 3)
    save_bench(job, "1", 1.5, 1.3, 1.1)
    assert (advice().basis, advice().arm.tokens) == ("measured", 2)
    save_bench(job, "2", 1.5, 1.3, 0.77)
    for slower in (advice(), advice(drafters=[str(job.folder.drafter)])):
        assert ("--speculative-config" in slower.line.arguments, slower.as_json()["serve_args"]) == (False, None)
    assert "slower than no speculation at 32 requests. It pays at 1 and 8 requests." in str(advice())
    assert BestLine.of(advice()).command == ()
    assert (advice(concurrency=[1, 8]).basis, advice(concurrency=[1, 8]).arm.tokens) == ("measured", 2)
    assert advice(concurrency=[128]).basis == "modelled"


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"lengths": (1.0, 1.0, 1.0)}, "no faster than no speculation"),
        ({"ratio": (0.9, 1.1)}, "not shown to beat an untrained drafter"),
        ({"ratio": (0.7, 0.9)}, "Keep serving with no drafter"),
    ],
)
def test_a_drafter_gets_no_line_without_evidence_unless_it_is_named(tmp_path, dense, run, reason):
    job = finished_run(tmp_path, dense, **run)
    advice = advice_on_run(job.folder)
    assert (advice.as_json()["serve_args"], reason in str(advice), "vllm serve" in str(advice)) == (None, True, False)
    if advice.objection:
        with pytest.raises(BadInput, match=reason):
            plan_serving(load_config(job.folder.config))
    else:
        assert plan_serving(load_config(job.folder.config))[1].arm == Arm("none")
    assert plan_serving(load_config(job.folder.config, [f"bench.drafters={job.folder.path}"]))[1].arm.method == "dflash"


def job_with_template(folder, template, added_tokens, **sections):
    tokenizer = targets.save_tokenizer(model := targets.save_dense(folder / "target"), template)
    tokenizer.add_tokens(added_tokens)
    tokenizer.save_pretrained(model)
    return small_job(folder, model, **sections), tokenizer


@pytest.mark.parametrize(
    ("template", "server", "tools", "reasoning"),
    [
        ("qwen3_6", {}, "qwen3_coder", "qwen3"),
        ("qwen3", {}, "hermes", "qwen3"),
        ("qwen2_5", {}, "hermes", None),
        ("glm4moe", {}, "glm45", "glm45"),
        ("llama3_1", {}, "llama3_json", None),
        ("gptoss", {}, "openai", "openai_gptoss"),
        ("smollm2", {}, None, None),
        ("qwen3_6", {"tool_call_parser": "qwen3_xml", "reasoning_parser": "none"}, "qwen3_xml", None),
    ],
)
def test_the_parsers_follow_the_target_s_real_template(tmp_path, template, server, tools, reasoning):
    text = metadata.distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
    job, _ = job_with_template(tmp_path, text, ["<|python_tag|>"], server=server)
    expected = ["--enable-auto-tool-choice", f"--tool-call-parser={tools}"] * bool(tools)
    assert parser_flags(job) == expected + [f"--reasoning-parser={reasoning}"] * bool(reasoning)


@pytest.mark.vllm
@pytest.mark.parametrize("added", [[], ["<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"]])
@pytest.mark.parametrize(
    ("kind", "name"), [*(("tool-call", name) for name in TOOL_PARSERS), *(("reasoning", n) for n in REASONING_PARSERS)]
)
def test_a_parser_is_chosen_only_if_vllm_can_build_it_for_the_vocabulary(tmp_path, kind, name, added):
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    markers = (TOOL_PARSERS if kind == "tool-call" else REASONING_PARSERS)[name]
    job, tokenizer = job_with_template(tmp_path, targets.PLAIN_TEMPLATE + " ".join(markers), added)
    find = ToolParserManager.get_tool_parser if kind == "tool-call" else ReasoningParserManager.get_reasoning_parser
    if f"--{kind}-parser={name}" in parser_flags(job):
        assert find(name)(tokenizer)
    else:
        with pytest.raises(RuntimeError, match="could not locate"):
            find(name)(tokenizer)


def test_the_report_s_table_is_markdown_in_which_a_name_stays_one_cell():
    text = Report(target="t", setting="", rows=[row(arm="a|<b>\n[c]" + "d" * 300)]).table()
    parser = MarkdownIt().enable("table")
    assert parser.render(text).count("</td>") == 11
    assert f"<td>a|&lt;b&gt; [c]{'d' * 300}</td>" in parser.render(text)
