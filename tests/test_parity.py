"""Each way in which a server's states have been wrong is caught at the start, and named."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import tenacity
import torch
from transformers import AutoModelForCausalLM

import targets
from commands import draftline, read_status, small_job, started, wait_until, write_config
from draftline.errors import RunFailed, ServerFault
from draftline.hidden_states import parity
from draftline.hidden_states.client import Client
from draftline.hidden_states.parity import Comparison, ParityCheck
from draftline.system.machine import free_port
from draftline.target.config import read_target
from draftline.target.layerwise import reference_states
from draftline.target.shared import load_shared
from saboteur import Saboteur, refuse, serving, spoil_states

CPU, IDS, TAPS = torch.device("cpu"), list(range(10, 110)), [1, 3]


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_a_layer_at_a_time_equals_the_whole_model_and_holds_one_layer(request, model, monkeypatch):
    from draftline.target import layerwise

    folder, decoders, most = request.getfixturevalue(model), [], []
    decoder_of = layerwise.decoder_of
    monkeypatch.setattr(layerwise, "decoder_of", lambda model: decoders.append(decoder_of(model)) or decoders[0])

    def count_weights(_):
        most.append(sum(not weight.is_meta for weight in decoders[0].parameters()))

    states = reference_states(read_target(str(folder)), IDS, CPU, count_weights)
    whole = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    *layers, normed = whole(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(states[:, :-2], torch.cat(layers).transpose(0, 1))
    torch.testing.assert_close(states[:, -1], normed[0])
    assert most == [0] * states.shape[1]  # each part has been emptied before the next is filled


def test_under_noise_that_exceeds_a_layer_s_step_the_right_tap_passes_and_its_neighbour_fails():
    torch.manual_seed(0)
    reference = torch.randn(50, 66, 512).cumsum(1)

    def served(layer):
        states = reference[:, layer + 1 : layer + 2]
        return Comparison(states + 0.15 * states.std() * torch.randn_like(states), reference, [61])

    assert served(61).diagnosis(parity.LIMITS["bfloat16"]) is None
    assert "the output of layer 60" in served(60).diagnosis(parity.LIMITS["bfloat16"])


@pytest.fixture(scope="module")
def real(tmp_path_factory, dense):
    folder, port = tmp_path_factory.mktemp("parity"), free_port()
    config = write_config(folder, dense, target={"layers": TAPS})
    with serving(config, port, folder / "server.log"):
        yield config, port, small_job(folder, dense, target={"layers": TAPS})


def check_servers(real, choose=lambda *_: None, job=None, shared=None):
    job = job or real[2]
    with Saboteur(real[1], choose) as server:
        check = ParityCheck.of(job, IDS, CPU, lambda _: None)
        return check.check_servers([Client(server.url, 30)], shared or load_shared(job.target, CPU, torch.float32))


WRONG = {
    "zeros": (lambda states, _: states * 0, "all zeros"),
    "a blank chunk": (lambda states, _: states * (torch.arange(100) < 64)[:, None, None], "all zeros: 108 of"),
    "a stale chunk": (lambda states, _: torch.cat([states[:80], states[:20]]), "the first being token 80"),
    "shifted taps": (lambda _, every: every[:, [1, 3, 5]], "the output of layer 0: the taps are shifted"),
    "shifted tokens": (lambda states, _: states.roll(1, 0), "the state of the one before"),
    "reordered": (lambda states, _: states[:, [1, 0, 2]], "layer 3's: the layers are reordered"),
    "final norm": (lambda _, every: every[:, [2, 4, 7]], "after the final norm"),
    "normalised": (lambda states, _: torch.nn.functional.rms_norm(states, [128]), "normalised or scaled"),
    "shortened": (lambda states, _: states[16:], "shape (84, 3, 128), not (100, 3, 128)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_states_get_their_diagnosis_and_the_ways_out(real, monkeypatch, fault):
    monkeypatch.setattr(parity._RETRYING, "wait", tenacity.wait_none())
    (change, diagnosis), every = WRONG[fault], reference_states(real[2].target, IDS, CPU)
    with pytest.raises(ServerFault, match=re.escape(diagnosis)) as failure:
        check_servers(real, lambda *_: spoil_states(lambda states: change(states, every)))
    assert all(way in str(failure.value) for way in ("--gdn-prefill-backend", "server.engine=transformers"))
    assert not list(real[2].handoff.dir.iterdir())


@pytest.mark.slow
def test_right_states_pass_and_a_prefix_cache_does_not(real, monkeypatch):
    monkeypatch.setattr(parity._RETRYING, "wait", tenacity.wait_none())
    assert "match transformers'" in check_servers(real)
    assert "match transformers'" in check_servers(real, lambda number, _: refuse(500) if number <= 3 else None)
    with pytest.raises(ServerFault, match="answered 500"):
        check_servers(real, lambda number, _: refuse(500) if number <= 4 else None)
    with pytest.raises(ServerFault, match="no prefix caching"):
        check_servers(real, lambda number, _: spoil_states(lambda states: states[96:]) if number > 1 else None)


@pytest.mark.slow
def test_a_server_that_batches_is_checked_past_the_window_and_under_load(real, monkeypatch):
    monkeypatch.setattr(parity, "PROBE_TOKENS", 100)
    values = {"server.engine": "vllm", "server.batch_tokens": 256, "drafter.windows": (64, None)}
    job, lengths = real[2].with_values(values), []
    assert "192 tokens match" in check_servers(real, lambda _, prompt: lengths.append(len(prompt)), job)
    assert lengths[:2] == [192, 100]
    assert len(lengths) == 10 and sum(lengths[2:]) > 3 * 256

    past_the_window = spoil_states(lambda states: torch.cat([states[:150], states[:42]])[: len(states)])
    with pytest.raises(ServerFault, match="wrong for 42 of 192 tokens, the first being token 150"):
        check_servers(real, lambda *_: past_the_window, job)
    second_chunk = spoil_states(lambda states: torch.cat([states[:40], states[:-40]]))
    hybrid = job.model_copy(update={"target": replace(job.target, hybrid=True)})
    with pytest.raises(ServerFault, match=r"(?s)in a full batch .* being token 40.*--gdn-prefill-backend=triton"):
        check_servers(real, lambda number, _: second_chunk if number == 7 else None, hybrid)
    assert not list(job.handoff.dir.iterdir())


@pytest.mark.slow
def test_a_server_for_long_documents_is_checked_after_a_reused_prefix(real):
    def stale_in_an_excerpt(request):
        spoil_states(lambda states: states.roll(3 * ("kv_transfer_params" in request.body), 0))(request)

    job = real[2].with_values({"data.short_tokens": 128})
    assert "in chunks after a reused prefix" in check_servers(real, job=job)
    with pytest.raises(ServerFault, match="other states after a reused prefix"):
        check_servers(real, lambda *_: stale_in_an_excerpt, job)


@pytest.mark.slow
def test_other_weights_fail_and_so_do_logits_that_we_compute_wrongly(real, tmp_path):
    job, model = real[2], AutoModelForCausalLM.from_pretrained(real[2].target.name)
    model.model.layers[2].mlp.down_proj.weight.data.normal_(std=0.05)
    targets._save(model, tmp_path, targets.PLAIN_TEMPLATE)
    with pytest.raises(ServerFault, match=r"Layer 3 is off by .* other weights"):
        check_servers(real, job=job.model_copy(update={"target": read_target(str(tmp_path))}))
    shared = load_shared(job.target, CPU, torch.float32)
    for wrong in ({"norm_gain": shared.norm_gain + 1}, {"norm_gain": shared.norm_gain * 1.1}, {"logit_cap": 0.5}):
        with pytest.raises(RunFailed, match=r"predicts other text.* The server is not at fault") as failure:
            check_servers(real, shared=replace(shared, **wrong))
        assert "skip_checks" not in str(failure.value)


@pytest.mark.slow
def test_a_quantised_target_must_at_least_predict_its_text_and_the_check_can_be_skipped(real, tmp_path):
    job, folder = real[2], shutil.copytree(real[2].target.name, tmp_path / "target")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    job = job.model_copy(update={"target": read_target(str(folder))})
    with pytest.raises(
        ServerFault, match=r"does not predict the text.* No exact check was made, because .* awq"
    ):  # as no random model does
        check_servers(real, job=job)
    shared = load_shared(job.target, CPU, torch.float32)
    knowing = spoil_states(lambda states: shared.head[IDS[1:] + IDS[:1], None].expand_as(states) / shared.norm_gain)
    assert "NOT compared with transformers: the target can't" in check_servers(
        real, lambda *_: knowing, job, replace(shared, head=shared.head * 10)
    )
    assert "run.skip_checks" in check_servers(real, job=job.with_values({"run.skip_checks": ("states",)}))


@pytest.mark.slow
def test_a_run_against_a_server_with_other_taps_takes_no_step(real):
    config, port, job = real
    failed = draftline("train", config, f"server.port={port}", "target.layers=[1,2]", status=1)
    assert "In place of layer 2's output it has the output of layer 3" in failed.stderr
    status = read_status(job.folder.path)
    assert (status["state"], status["step"], job.folder.metrics.read()) == ("FAILED", 0, [])


@pytest.mark.slow
def test_the_workers_get_ready_before_the_server_and_a_stop_then_ends_them(tmp_path, dense):
    config, run, log = write_config(tmp_path, dense, server={"port": free_port()}), tmp_path / "run", tmp_path / "log"

    def is_waiting():
        return (status := read_status(run)).get("precision") and "waiting for the server" in status["activity"]

    with started("train", config, "train.workers=2", log=log) as trainer:
        wait_until(is_waiting, trainer, log)
        assert (read_status(run)["state"], read_status(run)["proof"]) == ("LOADING", None)
        trainer.terminate()
        assert trainer.wait(60) == 75
    assert (read_status(run)["state"], read_status(run)["error"]) == ("STOPPED", None)
    assert "with a checkpoint" not in log.read_text()
