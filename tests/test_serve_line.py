"""The serve line that `bench` advises: its schedule, its verdict and its parsers."""

from importlib import metadata
from unittest.mock import Mock

import pytest
from markdown_it import MarkdownIt

import targets
from commands import small_config, small_job
from drafters import FULL, save_random_drafter
from draftline.config import parse_config
from draftline.serving.advice import Advice
from draftline.serving.arms import Setup
from draftline.serving.bench import _advice
from draftline.serving.line import Arm
from draftline.serving.parsers import REASONING_PARSERS, TOOL_PARSERS, parser_flags
from draftline.serving.report import Report, Row
from draftline.serving.serve_drafter import choose_arm
from draftline.target.config import read_target


def measured(method="greedy", **by_tokens):
    """Takes the speed-ups at 1, 8 and 32 requests, as in `k3=(1.5, 1.4, 1.2)`."""
    return {
        (method, int(name[1:]), concurrency): speed_up
        for name, speed_ups in by_tokens.items()
        for concurrency, speed_up in zip((1, 8, 32), speed_ups, strict=True)
    }


def row(**changes):
    return Row(**dict.fromkeys(Row.model_fields, 1) | {"arm": "d", "queued_share": 0, "preemptions": 0} | changes)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("speed_ups", "tokens"),
    [
        (measured(k3=(1.5, 1.4, 1.2), k15=(2.0, 1.3, 0.8)), [15, 3, 3, 3, 3, 0, 0]),
        (measured(k3=(1.5, 1.01, 0.7), k15=(2.0, 0.9, 0.5)), [15, 0, 0, 0, 0, 0, 0]),
        (measured(k3=(0.9, 1.3, 1.0), k15=(1.0, 1.6, 0.9)), [0, 15, 15, 0, 0, 0, 0]),
    ],
)
def test_vllm_reads_the_schedule_as_the_best_length_for_each_load(speed_ups, tokens):
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    advice = Advice.derive("d", speed_ups)
    lookup = build_dynamic_sd_schedule_lookup(list(advice.schedule), 256, advice.tokens)
    assert [lookup[batch] for batch in (1, 2, 8, 9, 32, 33, 256)] == tokens


def test_a_line_that_was_slower_under_load_gives_way_to_a_fixed_length_that_never_was():
    def advised(line, **by_tokens):
        setup = Mock(drafters={"d": 16}, serving_arguments=lambda arm: [str(arm.tokens), *arm.options])
        setup.job.bench.concurrency = (1, 8, 32)
        results = {Arm("dflash", int(k[1:]), "d"): dict(zip((1, 8, 32), v, strict=True)) for k, v in by_tokens.items()}
        advice = _advice(setup, results, lambda _: dict(zip((1, 8, 32), line, strict=True)))
        return advice.command[2:], advice.pays_up_to

    arms = {"k3": (1.3, 1.2, 1.1), "k7": (1.9, 1.4, 1.04), "k16": (1.6, 1.6, 0.7)}
    following_the_load = ["16", "num_speculative_tokens_per_batch_size"]
    assert advised((1.7, 1.6, 0.8), **arms) == (["7"], 32)
    assert advised((1.7, 1.6, 1.0), **arms) == (following_the_load, 32)
    assert advised((1.7, 1.6, 0.8), k16=arms["k16"]) == (following_the_load, 8)


def test_the_faster_way_of_drafting_is_taken():
    speed_ups = measured(k3=(1.5, 1.2, 1.1)) | measured("probabilistic", k3=(1.4, 1.4, 1.2))
    assert Arm.advised(Advice.derive("d", speed_ups)).options == {
        "draft_sample_method": "probabilistic",
        "num_speculative_tokens_per_batch_size": ((1, 32, 3), (33, 33, 0)),
    }


@pytest.mark.parametrize(
    ("speed_ups", "verdict", "is_printed"),
    [
        ({1: 1.8, 8: 1.2, 32: 1.0}, "never slower than no speculation, for up to 32", True),
        ({1: 1.8, 8: 0.9, 32: 1.1}, "faster for one request at", True),
        ({1: 0.9, 8: 1.2}, "Serve with no speculation", False),
        ({}, "could not be measured", False),
    ],
)
def test_the_line_is_advised_only_as_far_as_it_was_measured_to_pay(speed_ups, verdict, is_printed):
    advice = Advice(
        drafter="d",
        sample_method="greedy",
        schedule=((1, 1, 3),),
        command=["vllm", "serve", "a b"],
        speed_ups=speed_ups,
    )
    table = Report(target="t", setting="", advice=advice).table()
    assert verdict in table
    assert ("vllm serve 'a b'" in table) == is_printed


@pytest.mark.parametrize(
    ("changes", "warns"), [({"queued_share": 0.05}, False), ({"queued_share": 0.4}, True), ({"preemptions": 2}, True)]
)
def test_requests_that_waited_for_kv_memory_are_reported(changes, warns):
    assert ("KV cache is too small" in Report(target="t", setting="", rows=[row(**changes)]).table()) == warns


@pytest.mark.vllm
def test_serving_follows_the_newest_benchmark_and_warns_if_its_line_did_not_pay(tmp_path, dense, capsys):
    own = save_random_drafter(tmp_path / "run/drafter", read_target(str(dense)), layers=(FULL, FULL), block_size=6)
    setup = Setup.of(parse_config(small_config(tmp_path, dense)))
    advice = Advice(drafter=own, sample_method="greedy", schedule=((1, 8, 3), (9, 9, 0)))

    def after_a_benchmark(name, speed_up):
        (folder := tmp_path / "run/bench" / name).mkdir(parents=True)
        judged = advice.model_copy(update={"speed_ups": {1: speed_up}})
        Report(target="t", setting="", rows=[row(arm=own, speculative_tokens=2)], advice=judged).write(folder)
        return choose_arm(setup, own)

    assert choose_arm(setup, own) == Arm("dflash", 5, own)
    assert after_a_benchmark("1", 1.5) == Arm.advised(advice)
    assert "WARNING" not in capsys.readouterr().out
    assert after_a_benchmark("2", 0.8) == Arm("dflash", 2, own)
    assert "WARNING: This drafter did not make serving faster" in capsys.readouterr().out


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
    assert parser.render(text).count("</td>") == 9
    assert f"<td>a|&lt;b&gt; [c]{'d' * 300}</td>" in parser.render(text)
