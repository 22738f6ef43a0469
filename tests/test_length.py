"""The default of data.max_tokens follows the data, and rows that are too long don't vanish."""

import shutil
from functools import partial

import pytest

import targets
from commands import admitted, draftline, save_manifest, small_job, small_request, write_config, write_rows
from draftline.data.conversation import BadRow
from draftline.data.inputs import Reader
from draftline.data.length import check_room, with_length, with_length_if_here
from draftline.data.render import Renderer
from draftline.errors import BadInput
from draftline.jobs import memory
from draftline.jobs.placement import Placement
from draftline.jobs.writer import generation_settings
from draftline.launch.prepare import prepare_without_server
from draftline.regeneration.generators import NO_ROOM
from draftline.regeneration.output import Output


@pytest.fixture(scope="module")
def target(tmp_path_factory, dense):
    folder = shutil.copytree(dense, tmp_path_factory.mktemp("long") / "target")
    return targets.edit_config(folder, max_position_embeddings=32768)


@pytest.fixture(scope="module")
def rows(target):
    """Returns rows whose prompts have about so many tokens."""
    each = len(Renderer(str(target)).tokenizer.encode(" sea" * 100)) / 100
    return lambda tokens, count: [
        {"prompt": f"{n}" + " sea" * int(tokens / each), "response": "It is so."} for n in range(count)
    ]


def request(folder, target, rows, quota="1GiB", **data):
    data = {"files": [str(write_rows(folder / "rows", rows))], "max_samples": None, "max_tokens": None} | data
    return small_request(folder, target, data=data, handoff={"quota": quota})


@pytest.mark.parametrize(
    ("tokens", "regenerate", "length"),
    [
        (50, False, 4096),
        (50, True, 4096),
        (3000, False, 4096),
        (3000, True, 8192),
        (5000, False, 8192),
        (20000, True, 32767),
        (40000, False, 4096),  # No length would keep that row.
    ],
)
def test_the_default_holds_the_longest_row_in_every_command(tmp_path, target, rows, tokens, regenerate, length):
    config = request(tmp_path, target, rows(20, 100) + rows(tokens, 1), regenerate=regenerate)
    job = admitted(config).job
    assert (job.data.max_tokens, "data.max_tokens" in job.chosen) == (length, True)
    assert with_length_if_here(config).data.max_tokens == length
    assert with_length(config, Reader(config, resumes=False)).data.max_tokens == length


def test_long_prompts_are_all_kept_and_a_stored_run_keeps_its_length(tmp_path, target, rows):
    inputs = admitted(request(tmp_path, target, rows(20, 3) + rows(5000, 27)))
    assert len(prepare_without_server(inputs).corpus) == 30
    save_manifest(inputs.job)
    assert admitted(request(tmp_path, target, rows(20000, 3))).job.data.max_tokens == 8192


def test_the_default_stops_at_the_quota_and_at_the_gpus_memory(tmp_path, target, rows):
    config = request(tmp_path, target, rows(5000, 2) + rows(20000, 2))
    job = small_job(tmp_path, target, data={"max_tokens": 12288})
    needs = memory.server_needs(job) + memory.trainer_bytes(job)
    assert with_length(config, Reader(config), Placement((), (), True, int(needs / 0.98) + 1)).data.max_tokens == 8192
    assert with_length(config, Reader(config), Placement((), (), True, 2 * int(needs))).data.max_tokens == 32767
    small = request(tmp_path, target, rows(5000, 2), quota=8 * 6000 * job.bytes_per_token)
    assert admitted(small).job.data.max_tokens == 6000


@pytest.mark.parametrize("regenerate", [False, True])
def test_losing_much_of_one_source_stops_the_work_before_any_server(tmp_path, target, rows, regenerate):
    large = write_rows(tmp_path / "large", rows(20, 100))
    files = [str(large), str(tmp_path / "rows")]
    start = partial(request, tmp_path, target, rows(30, 7) + rows(300, 3), files=files, regenerate=regenerate)
    for _ in range(2):  # The second time, the prepared data may be in the cache.
        with pytest.raises(BadInput, match=rf"In 3 of the 10 rows of {files[1]}, .*\(256\)\. The first is .*line 8"):
            prepare_without_server(admitted(start(max_tokens=256)))
    allowed = admitted(start(max_tokens=256, max_bad_share=0.3))
    check_room(allowed.job, allowed.parts["held out"])
    assert regenerate or len(prepare_without_server(allowed).corpus) == 107


def test_a_run_that_began_without_such_rows_goes_on(tmp_path, target, rows):
    start = partial(request, tmp_path, target, rows(30, 3) + rows(300, 7), max_tokens=256)
    data = prepare_without_server(inputs := admitted(start(max_bad_share=1)))
    save_manifest(inputs.job, data_fingerprint=data.fingerprint)
    assert prepare_without_server(admitted(start())).fingerprint == data.fingerprint


def test_a_regenerated_file_goes_on_when_its_data_needs_a_longer_default(tmp_path, target):
    settings, path = generation_settings(small_job(tmp_path, target)), tmp_path / "out.jsonl"
    with Output.open(path, settings, str(target)) as output:
        output.rows.add("short", {"messages": []})
        output.rows.on_refusal("long", BadRow(NO_ROOM))
    with Output.open(path, settings | {"data.max_tokens": 8192}, str(target), {"data.max_tokens"}) as output:
        assert (list(output.rows.offsets), output.rows.refused) == (["short"], {})


@pytest.mark.slow
def test_regenerate_stops_before_it_writes_anything(tmp_path, target, rows):
    path = write_rows(tmp_path / "rows", rows(30, 3) + rows(300, 7))
    config = write_config(tmp_path, target, data={"files": [str(path)]})
    assert "In 7 of the 10 rows" in draftline("regenerate", config, status=2).stderr
    assert not (tmp_path / "run").exists()
