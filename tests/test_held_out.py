"""On traffic of many shapes, the held-out set is honest, near its share, stable, and large enough for a verdict."""

import json
import random
import uuid
from datetime import datetime, timedelta
from itertools import chain, count

import numpy as np
import pytest
from reading import regenerating

import targets
from commands import draftline, save_manifest, small_job, small_request, write_config, write_rows
from draftline import api
from draftline.data.conversation import Conversation, Document
from draftline.data.corpus import MAIN, REPLAY, Corpus, write_corpus
from draftline.data.generated import response_spans
from draftline.data.grouping import is_known
from draftline.data.inputs import Reader
from draftline.data.prepare import prepare_corpus
from draftline.data.signature import STOCK_TOKENS, Signature, hash_of, signature
from draftline.launch.fitting import fit_to_data
from draftline.launch.prepare import prepare_without_server
from draftline.launch.train import _overlap_notes
from draftline.train.plan import DataPlan

WORDS = ["red", "fox", "river", "stone", "cloud", "seven", "quiet", "north", "lamp", "salt", "winter", "paper"]
GREETING, REFUSAL = "Hello! How can I help you today?", "I am sorry, but I cannot help with that request."
SYSTEM = "You are the helpful assistant of a shop. " * 4


def text(*seed):
    return " ".join(random.Random(str(seed)).choices(WORDS, k=12))


def row(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def exchanges(task, first, last):
    return [text(task, turn, role) for turn in range(first, last) for role in "qa"]


def log(task, window=6, opening=()):
    """Each request of one conversation, with its last `window` exchanges."""
    return [row(*opening, *exchanges(task, max(0, end - window), end)) for end in range(1, 7)]


def moment(task, repeat):
    return datetime(2025, 1, 1) + timedelta(seconds=random.Random(str((task, repeat))).randrange(10**7))


def repeats(form, in_system=False):
    """The form has the prompt as {0}, a moment as {1}, a UUID as {2} and a counter as {3}."""

    def rows(task):
        for n in range(8):
            values = moment(task, n), uuid.uuid5(uuid.NAMESPACE_OID, f"{task} {n}"), 8 * task + n
            stamped = form.format(SYSTEM if in_system else text(task), *values)
            yield row(text(task) if in_system else stamped, text(task, "a"), system=stamped * in_system)

    return lambda task: list(rows(task))


def tool_traffic(task):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": json.dumps({"at": "the queue"})}}
    messages = [
        {"role": "user", "content": "Handle the next ticket."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": text(task)},
        {"role": "assistant", "content": text(task, "a")},
    ]
    return [{"messages": messages, "tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}]}]


def tokens(*spans):
    """The spans alternate between prompt and response, and each is made from its seed."""
    ids = [random.Random(str(seed)).choices(range(10, 200), k=16) for seed in spans]
    return {"input_ids": list(chain(*ids)), "loss_mask": [n % 2 for n in range(len(ids)) for _ in range(16)]}


# Each of these gives the rows of one conversation.
TRAFFIC = {
    "the last three exchanges": lambda task: log(task, 3),
    "the last three exchanges, newest first": lambda task: log(task, 3)[::-1],
    "the last three exchanges, shuffled": lambda task: random.Random(task).sample(log(task, 3), 6),
    "the last two exchanges": lambda task: log(task, 2),
    "a growing log": log,
    "a growing log, newest first": lambda task: log(task)[::-1],
    "a growing log that opens with a greeting": lambda task: log(task, opening=("Hi", GREETING)),
    "a timestamp first": repeats("[{1:%Y-%m-%d %H:%M:%S}] {0}"),
    "a date inside": repeats("Today is {1:%A, %B %d, %Y}. {0} (sent at {1:%I:%M %p})"),
    "an id last": repeats("{0}\nrequest {2}"),
    "a counter with a label": repeats("request_id={3} {0}"),
    "a time in the system prompt": repeats("{0} Now: {1:%Y-%m-%dT%H:%M:%SZ}", in_system=True),
    "Hi": lambda task: [row(("Hi", "/start")[task % 2], GREETING, *exchanges(task, 0, 1))],
    "a shared opening": lambda task: [row(SYSTEM, REFUSAL, "Are you sure?", "OK", *exchanges(task, 0, 1))],
    "the task in the system prompt": lambda task: [row("Go.", text(task, "a"), system=text(task))],
    "a shared system prompt": lambda task: [row(*exchanges(task, 0, 1), system=SYSTEM)],
    "stock replies": lambda task: [row(text(task), ("OK", GREETING, REFUSAL)[task % 3], "thanks", text(task, "a"))],
    "sampled answers": lambda task: [row(text(task), text(task, n)) for n in range(8)],
    "tasks that differ in a number": lambda task: [row(f"Is {task} prime?", ("Yes", "No")[task % 2])],
    "tasks that differ in a date": lambda task: [row(f"What happened on {1800 + task}-03-01?", text(task))],
    "tools": tool_traffic,
    "tokens": lambda task: [tokens("Hi", "Hello", task, (task, "a"))],
}


@pytest.fixture
def plan_of(tmp_path, dense):
    """Returns the plan for some rows. `sampled` regenerates them, and no two responses are then the same."""
    numbers = count()

    def plan(rows, model=dense, sampled=False, known=(), **data):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        files = {"files": rows} | {key: data.pop(key) for key in list(data) if key.endswith("_files")}
        data |= {key: [str(write_rows(folder / f"{key}.jsonl", value))] for key, value in files.items()}
        data = {"max_samples": None, "max_tokens": 2000, "regenerate": sampled} | data
        job = small_job(folder, model, data=data)
        if not sampled:
            inputs = Reader(small_request(folder, model, data=data)).read(job)
            return DataPlan(job, prepare_without_server(inputs).corpus, known)
        rng = random.Random(0)
        regenerate = regenerating(folder, model, lambda *_: [*rng.choices(range(10, 200), k=16), targets.END])
        return DataPlan(job, prepare_corpus(job, regenerate, lambda _: None)[0])

    return plan


def rows_of(kind, tasks):
    return [line for task in tasks for line in kind(task)]


def responses(plan, indices):
    documents = (plan.corpus[index] for index in indices)
    spans = (document.input_ids[start:end] for document in documents for start, end in response_spans(document))
    return {span.tobytes() for span in spans if len(span) > STOCK_TOKENS}


def sides(plan):
    """Returns the responses that are trained on, and those that are scored, which must be others."""
    split = plan.split
    scored = responses(plan, np.concatenate([plan.validated, *split.comparison.values()]))
    trained = responses(plan, split.training)
    assert not scored & trained
    return trained, scored


@pytest.mark.parametrize("name", TRAFFIC)
def test_each_task_is_one_conversation_on_one_side_and_stays_there(plan_of, hybrid, name):
    options = {"validation_share": 0.2} | ({"model": hybrid} if name == "tools" else {})
    old, new = rows_of(TRAFFIC[name], range(60)), rows_of(TRAFFIC[name], range(60, 70))
    plan = plan_of(old, **options)
    groups, (trained, scored) = plan.corpus.groups, sides(plan)
    assert len(set(groups)) == 60
    assert 5 <= plan.corpus.conversations(plan.split.validation) <= 20
    larger = plan_of(new[: len(new) // 2] + old + new[len(new) // 2 :], **options)
    assert set(groups) < set(larger.corpus.groups)
    assert trained <= sides(larger)[0]
    assert scored <= sides(larger)[1]


@pytest.mark.parametrize("name", [name for name in TRAFFIC if any(word in name for word in ("three", "time", "greet"))])
def test_regenerated_rows_are_grouped_alike(plan_of, name):
    assert len(set(plan_of(rows_of(TRAFFIC[name], range(12)), sampled=True).corpus.groups)) == 12


def test_a_log_of_requests_has_no_last_answers(plan_of):
    rows = [{"messages": line["messages"][:-1]} for task in range(12) for line in log(task, 3)]
    assert len(set(plan_of(rows, sampled=True).corpus.groups)) == 12


def test_an_id_of_no_known_form_is_recognised_by_the_same_answer(plan_of):
    assert len(set(plan_of(rows_of(repeats("{3} {0}"), range(20))).corpus.groups)) == 20


def test_a_conversation_that_goes_on_stays_on_its_side(plan_of):
    logs = [log(task, 3) for task in range(40)]
    before, after = (plan_of([lines[n] for n in range(turns) for lines in logs]) for turns in (1, 6))
    assert set(before.corpus.groups) == set(after.corpus.groups)


@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("is_appended", [True, False])
def test_a_row_that_links_two_old_conversations_moves_neither(plan_of, turns, is_appended):
    old = [row(*exchanges(task, 0, turns)) for task in range(40)]
    links = [
        row(*exchanges(task, turns - 1, turns), *exchanges(task + 1, 0, turns), *exchanges("new", task, task + 1))
        for task in range(39)
    ]
    before = plan_of(old, validation_share=0.3)
    plan = plan_of(old + links if is_appended else links + old, validation_share=0.3)
    (trained, scored), (was_trained, was_scored) = sides(plan), sides(before)
    assert set(before.corpus.groups) <= set(plan.corpus.groups)
    if is_appended:  # A response that two conversations have stays with the earlier row.
        assert (was_trained & scored, was_scored & trained) == (set(), set())
    assert "Some responses are both in the training data and held out" in next(_overlap_notes(plan))


def test_a_common_refusal_is_trained_on_and_not_scored(plan_of):
    plan = plan_of([row(text(task), REFUSAL if task % 2 else text(task, "a")) for task in range(100)])
    trained, scored = sides(plan)
    assert (len(trained), len(scored), len(set(plan.corpus.groups))) == (41, 10, 100)


def test_data_with_a_single_response_is_scored_with_a_warning(plan_of):
    plan = plan_of([row(text(task), REFUSAL) for task in range(40)])
    assert len(plan.split.validation) == 10
    assert "WARNING: Every held-out response of data.files is also trained on" in next(_overlap_notes(plan))


def test_no_response_of_a_validation_file_or_of_the_held_out_replay_is_trained_on(plan_of):
    def rows(prompts, answers):
        return [row(text(prompts, n), text(n, "a")) for n in answers]

    listed, old = rows("listed", range(12)), rows("old", range(50, 150))
    plan = plan_of(rows("new", range(100)), validation_files=listed, replay_files=old)
    sides(plan)
    assert len(plan.split.comparison["validation_files.jsonl"]) == 12


def test_the_api_returns_the_masks_that_a_run_uses(tmp_path, dense):
    rows = [row("Hi", GREETING, *exchanges(task, 0, 1)) for task in range(40)]
    data = {"files": [str(write_rows(tmp_path / "rows.jsonl", rows))], "max_samples": None, "regenerate": False}
    prepared = api.prepare(write_config(tmp_path, dense, data=data))
    assert [len(response_spans(document)) for document in prepared.validation] == [1] * 10
    assert [len(response_spans(document)) for document in prepared.train] == [2] * 30


def test_the_record_knows_trained_prompts_whatever_their_stamps_and_no_others(plan_of):
    def known(record, *rows):
        signatures = [signature(Conversation(tuple(line["messages"]), None, ""), str) for line in rows]
        return is_known(signatures, record).tolist()

    greeted = [row("Hi", GREETING, *exchanges(task, 0, 1)) for task in range(12)]
    plan = plan_of([*greeted[:10], row("Hi", "Good morning"), row(f"[10:30] {text(0)}", text(1))])
    record = plan.corpus.grouping.record(np.arange(12))
    assert known(record, greeted[0], greeted[11], row("Hi"), row(f"[11:45] {text(0)}")) == [True, False, True, True]
    first_messages = np.array([hash_of(b"Hi"), hash_of(f"[10:30] {text(0)}".encode())], np.uint64)
    assert known(first_messages, greeted[11], row(f"[10:30] {text(0)}"), row(text(5))) == [True, True, False]
    assert len(plan.corpus.grouping.known(first_messages)) == 12


@pytest.mark.parametrize(("rows", "held_out"), [(20, 1), (30, 10), (150, 10), (1000, 50)])
def test_the_default_share_holds_out_just_enough_for_a_verdict(tmp_path, dense, rows, held_out):
    corpus = evenly_hashed(tmp_path, rows, tokens=10)
    assert len(DataPlan(small_job(tmp_path, dense), corpus).split.comparison[MAIN]) == held_out
    asked = DataPlan(small_job(tmp_path, dense, data={"validation_share": 0.05}), corpus)
    assert len(asked.split.held_out) == int(0.05 * rows)


def test_long_rows_get_a_verdict_from_the_compare_stage_unless_its_tokens_were_limited(tmp_path, dense):
    corpus = evenly_hashed(tmp_path, 400, tokens=33_000)
    plan = DataPlan(small_job(tmp_path, dense), corpus)
    assert (len(plan.split.validation), len(plan.split.comparison[MAIN]), plan.has_compare_stage) == (1, 10, True)
    asked = DataPlan(small_job(tmp_path, dense, data={"comparison_tokens": 262_144}), corpus)
    assert (len(asked.split.comparison[MAIN]), asked.has_compare_stage) == (7, False)


def evenly_hashed(folder, rows, tokens):
    document = Document(np.zeros(tokens, np.int32), np.ones(tokens, bool))
    hashes = [(2 * n + 1) * 2**63 // rows + 2**32 for n in range(rows)]
    write_corpus(folder / "documents.arrow", [[(document, Signature(value)) for value in hashes]])
    return Corpus(folder)


@pytest.mark.parametrize("old_rows", [150, 1000])
def test_a_warm_start_on_150_prompts_has_an_outcome_on_the_replayed_data_too(plan_of, old_rows):
    old, new = ([row(*exchanges((name, n), 0, 1)) for n in range(size)] for name, size in (("a", old_rows), ("b", 150)))
    start = plan_of(old)
    plan = plan_of(new, replay_files=old, known=start.corpus.grouping.record(start.split.training))
    assert min(len(plan.split.comparison[name]) for name in (MAIN, REPLAY)) >= 10
    assert not sides(plan)[1] & sides(start)[0]
    assert np.isin(plan.split.training, plan.corpus.parts[REPLAY]).mean() == pytest.approx(0.25, abs=0.01)


def test_a_warm_start_holds_out_ten_conversations_that_its_start_was_not_trained_on(tmp_path, dense):
    corpus = evenly_hashed(tmp_path, 150, tokens=10)
    job = small_job(tmp_path, dense).with_values({"drafter.init": "start"})
    plan = fit_to_data(job, corpus, corpus.groups[7:60])
    assert plan.split.comparison[MAIN].tolist() == plan.split.held_out.tolist() == [*range(7), 60, 61, 62]
    save_manifest(plan.job.with_values({"drafter.init": None}))
    assert DataPlan(small_job(tmp_path, dense), corpus).split.held_out.tolist() == plan.split.held_out.tolist()


@pytest.mark.slow
def test_a_run_from_scratch_with_a_small_validation_set_has_a_verdict_on_each_set(tmp_path, dense):
    rows = [row("Hi", GREETING, *exchanges(task, 0, 1)) for task in range(52)]
    data = {"max_samples": None, "regenerate": False, "validation_tokens": 300}
    data["files"], data["validation_files"] = (
        [str(write_rows(tmp_path / name, part))] for name, part in (("a.jsonl", rows[:40]), ("b.jsonl", rows[40:]))
    )
    said = draftline("run", write_config(tmp_path, dense, data=data)).stdout
    verdict = json.loads((tmp_path / "run/verdict.json").read_text())
    assert (verdict["held_out"]["conversations"], verdict["others"]["b.jsonl"]["conversations"]) == (10, 12)
    assert (verdict["outcome"], verdict["is_paired"]) == ("better", True)
    assert "so 22 copies are not scored, and 0 are not trained on" in said
