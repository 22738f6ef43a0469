"""The Python API: overrides as a dict, prompts in memory, and the commands that run as processes."""

import pytest

from commands import small_config, small_job, write_config, write_rows
from drafters import save_random_drafter
from draftline import api
from draftline.data.prepare import prepare_corpus
from draftline.train.plan import DataPlan


def test_overrides_may_be_a_dict_whose_values_keep_their_types_and_their_text(tmp_path, dense):
    path, text = write_config(tmp_path, dense), "no: [a, 'b'] #\n\U0001f600 ${x}"
    config = api.load_config(path, {"train.lr": 1e-5, "data": {"files": (tmp_path,)}, "target.chat_template": text})
    assert (config.train.lr, config.data.files, config.target.chat_template) == (1e-5, (str(tmp_path),), text)
    assert (config.train.passes, config.data.max_tokens) == (2, 256)
    again = api.load_config(config, {"train.lr": None, "target.revision": "no"})
    assert (again.train.lr, again.target.revision, again.data) == (None, "no", config.data)
    for overrides, message in (({"train.rl": 1}, "Did you mean"), ({"train.lr": object()}, "An override should be")):
        with pytest.raises(api.BadInput, match=message):
            api.load_config(path, overrides)


@pytest.mark.slow
def test_prepare_gives_the_documents_that_a_run_on_a_file_of_the_same_rows_would_have(tmp_path, dense):
    rows = [{"prompt": f"Spell {n}.", "response": f"It is {n}."} for n in range(12)]
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}] for r in rows]
    config = api.parse_config(small_config(tmp_path, dense))
    prepared = api.prepare(config, {"data.validation_share": 0.3}, prompts=[*rows[:6], *chats[6:]])
    data = {"files": [str(write_rows(tmp_path / "rows.jsonl", rows))], "validation_share": 0.3}
    job = small_job(tmp_path, dense, data=data)
    plan = DataPlan(job, prepare_corpus(job, None, lambda _: None)[0])
    for documents, indices in ((prepared.train, plan.split.training), (prepared.validation, plan.split.validation)):
        expected = [(plan.corpus[i].input_ids.tolist(), plan.corpus[i].loss_mask.tolist()) for i in indices]
        assert [(document.input_ids.tolist(), document.loss_mask.tolist()) for document in documents] == expected != []
    assert len(prepared.train[1:]) == len(prepared.train) - 1


def test_evaluate_scores_prompts_in_memory_as_it_does_a_file_of_them(tmp_path, dense):
    drafter = save_random_drafter(tmp_path / "drafter", small_job(tmp_path, dense).target)
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Sing."}, {"prompt": "Count to ten."}])
    prompts = ["Sing.", [{"role": "user", "content": "Count to ten."}]]
    (result,) = api.evaluate([drafter], dense, file, api.Options(6), prompts=prompts)
    assert (result.prompts, result.by_source["prompts"]) == (4, result.by_source[str(file)])
    for wrong, message in (("Sing.", "should be a list"), ([], "is empty"), (["a", {"b": {1}}], r"prompts\[1\]")):
        with pytest.raises(api.BadInput, match=message):
            api.evaluate([drafter], dense, prompts=wrong)
