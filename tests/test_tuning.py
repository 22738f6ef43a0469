"""The decisions of `draftline tune`, against a made-up server and clock. test_tuning_vllm.py has the real ones."""

import json
import shutil
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from commands import small_request
from drafters import save_random_drafter
from draftline import api
from draftline.config import load_config
from draftline.data.traffic import NewTraffic
from draftline.drafter.estimate import Estimate
from draftline.errors import BadInput, RetryableError, RunFailed
from draftline.evaluation.verdict import SetComparison, Verdict
from draftline.jobs.defaults import for_replay
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.tuning import command, loop, watch
from draftline.launch.tuning.command import parse_duration, tune
from draftline.launch.tuning.training import round_config, write_request
from draftline.runs.folder import RunFolder
from draftline.runs.tuning import KEPT_RUNS, Outcome, Round, TuningFolder
from draftline.serving.plugin.protocol import Point, Recording, Served, ServerStatus
from draftline.target.config import read_target

URL = "http://127.0.0.1:1"  # Nothing is sent there.


class Killed(BaseException):
    pass


def compared(low, high):
    length = Estimate(2, None)
    return SetComparison(conversations=20, start=length, best=length, ratio=Estimate((low + high) / 2, (low, high)))


BETTER, UNCLEAR, WORSE = compared(1.1, 1.3), compared(0.9, 1.1), compared(0.8, 0.9)


class World:
    """Stands in for the server, its recorded folder, the training and the clock."""

    def __init__(self, folder, target):
        self.config, self.target = small_request(folder, target), read_target(str(target))
        self.folder, self.traffic = TuningFolder.of(self.config.run_dir), folder / "traffic"
        self.traffic.mkdir()
        self.first = save_random_drafter(folder / "first", self.target)
        self.lengths, self.new_length = {self.first: 2.0}, 3.0
        self.now, self.rounds_a_second, self.recorded = 1e9, 200, 100
        self.on_new, self.on_old, self.trained = BETTER, UNCLEAR, []
        self.swaps, self.effects, self.fatal_effect = [], count(), None
        self.swap(self.first, URL)
        self.sleep(60)

    def sleep(self, seconds):
        self.now += seconds
        self.rounds += (rounds := round(seconds * self.rounds_a_second))
        self.accepted += round(rounds * (self.lengths[self.served] - 1))

    @property
    def served(self):
        return self.swaps[-1].source

    def status(self, _url):
        return ServerStatus(
            target=self.target.name,
            target_weights=[self.target.weights],
            speculative_tokens=2,
            started_at=0,
            acceptance_length=None,
            rounds=self.rounds,
            accepted_tokens=self.accepted,
            history=[Point(time=self.now, rounds=self.rounds, accepted_tokens=self.accepted)] * bool(self.rounds),
            drafter=self.swaps[-1],
            command_line_drafter=self.first,
            swaps=self.swaps,
            drafters_folder="/drafters",
            recording=None,
        )

    def swap(self, drafter, url, promoted_acceptance_length=None):
        if not self.swaps or drafter != self.served:
            self.swaps.append(Served(name="copy", path=drafter, source=drafter, swapped_at=self.now))
            self.rounds = self.accepted = 0
        self.swaps[-1] = self.swaps[-1].model_copy(update={"promoted_acceptance_length": promoted_acceptance_length})
        return self.status(url)

    def copy_new(self, _folder, since, _out, _target, _max_tokens=None):
        return NewTraffic({"file": self.recorded}, self.recorded - since.get("file", 0))

    def train(self, config):
        if not (run := RunFolder(config.run_dir)).verdict.exists():
            self.trained.append(config)
            self.lengths[save_random_drafter(run.drafter, self.target)] = self.new_length
            Verdict.of(1, True, self.on_new, {"replay": self.on_old}).write(run.verdict)

    def mortal(self, effect):
        """The command can be killed just before or just after anything that lasts."""

        def call(*arguments, **options):
            self.die_if_due()
            result = effect(*arguments, **options)
            self.die_if_due()
            return result

        return call

    def die_if_due(self):
        if next(self.effects) == self.fatal_effect:
            raise Killed

    def install(self, patch):
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now, sleep=lambda s: self.sleep(s))
        for module in (loop, watch):
            patch.setattr(module, "server_status", self.status)
        for module in (watch, command):
            patch.setattr(module, "time", clock)
        for name in ("swap", "copy_new", "train"):
            patch.setattr(loop, name, self.mortal(getattr(self, name)))
        patch.setattr(TuningFolder, "write", self.mortal(TuningFolder.write))
        return self

    def tune(self, new_requests=0):
        self.recorded += new_requests
        tune(self.config, URL, self.traffic)
        return self.outcomes()

    def outcomes(self):
        return [one.outcome for one in self.folder.read().rounds]

    def drafter(self, number):
        return str(self.folder.run(number).drafter)


@pytest.fixture
def world(tmp_path, dense, monkeypatch):
    return World(tmp_path, dense).install(monkeypatch)


@pytest.mark.parametrize(("new_length", "outcome", "swaps"), [(3.0, Outcome.KEPT, 1), (1.2, Outcome.ROLLED_BACK, 2)])
def test_after_a_kill_at_any_point_the_same_command_ends_the_same(tmp_path, dense, new_length, outcome, swaps):
    for point in count():
        (folder := tmp_path / str(point)).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            world = World(folder, dense).install(patch)
            world.new_length, world.fatal_effect = new_length, point
            try:
                world.tune()
                break
            except Killed:
                assert world.tune() == [outcome], point
            assert (len(world.trained), len(world.swaps)) == (1, 1 + swaps), point
            assert world.served == (world.drafter(1) if outcome == Outcome.KEPT else world.first)
    assert point >= 20


def test_the_verdict_scores_as_many_tokens_as_the_server_drafts(world):
    world.tune()
    assert world.trained[0].bench.speculative_tokens == (2,)


def test_a_round_waits_for_new_traffic_and_starts_from_the_served_drafter(world):
    world.recorded = loop.FEWEST_REQUESTS - 1
    assert world.tune() == []
    assert world.tune(1) == world.tune(5) == [Outcome.KEPT]
    assert world.swaps[-1].promoted_acceptance_length == 3.0
    world.new_length = 4.0
    assert world.tune(40) == [Outcome.KEPT] * 2
    assert [one.requests for one in world.folder.read().rounds] == [loop.FEWEST_REQUESTS, 45]
    assert [config.drafter.init for config in world.trained] == [world.first, world.drafter(1)]


@pytest.mark.parametrize(("on_new", "on_old"), [(UNCLEAR, UNCLEAR), (WORSE, BETTER), (BETTER, WORSE)])
def test_only_a_better_drafter_is_swapped_in_and_unlearnt_traffic_is_taken_again(world, on_new, on_old):
    world.on_new, world.on_old = on_new, on_old
    assert world.tune() == world.tune(5) == [Outcome.NOT_BETTER]
    assert len(world.swaps) == 1
    world.tune(30)
    assert world.folder.read().rounds[1].requests == 135


def forget_in_the_first_round(world, monkeypatch, old_rows):
    def train(config):
        world.on_old = UNCLEAR if world.trained else WORSE
        job = for_replay(resolve(config, Placement((), ())), replayed=400, old=old_rows, new=100)
        job.folder.write_config(job.settings, job.chosen)
        world.train(config)

    monkeypatch.setattr(loop, "train", train)
    world.config = api.load_config(world.config, {"train.optimizer": None, "train.lr": None})


def test_a_round_that_was_already_cautious_has_no_second_try(world, monkeypatch):
    forget_in_the_first_round(world, monkeypatch, old_rows=4000)
    assert world.tune() == [Outcome.NOT_BETTER]


def test_a_bold_round_that_forgets_is_followed_at_once_by_a_cautious_one(world, monkeypatch):
    forget_in_the_first_round(world, monkeypatch, old_rows=400)
    assert world.tune() == [Outcome.TOO_BOLD, Outcome.KEPT]
    jobs = [resolve(config, Placement((), ())) for config in world.trained]
    recipes = [(job.train.optimizer, job.train.lr, job.data.replay_share, job.drafter.init) for job in jobs]
    assert recipes == [("muon", 2e-3, 0.8, world.first), ("muon", 3e-4, 0.25, world.first)]
    assert [job.train.passes for job in jobs] == [2, 2]  # The config asks for two passes.


@pytest.mark.parametrize(("new_length", "outcome"), [(1.98, Outcome.KEPT), (1.92, Outcome.ROLLED_BACK)])
def test_a_small_difference_is_judged_at_the_end_of_the_watch(world, new_length, outcome):
    world.new_length, began = new_length, world.now
    assert world.tune() == [outcome]
    assert world.now - began >= 300


def test_an_idle_server_leaves_the_drafter_on_trial_for_the_next_command(world):
    world.new_length, world.rounds_a_second = 1.2, 0
    assert world.tune() == world.tune(100) == [Outcome.ON_TRIAL]
    world.rounds_a_second, world.recorded = 200, 100
    assert world.tune() == [Outcome.ROLLED_BACK]
    assert world.served == world.first


def test_a_good_drafter_comes_back_if_only_the_traffic_has_become_harder(world):
    world.new_length, world.lengths[world.first] = 1.5, 1.2
    assert world.tune() == [Outcome.KEPT]
    assert [served.source for served in world.swaps] == [world.first, world.drafter(1)] * 2


def test_a_drafter_that_somebody_swaps_in_during_a_round_stays(world, tmp_path, monkeypatch):
    world.lengths[by_hand := str(tmp_path / "by hand")] = 1.1
    monkeypatch.setattr(loop, "train", lambda config: (world.train(config), world.swap(by_hand, URL)))
    assert world.tune() == [Outcome.REPLACED]
    assert world.served == by_hand


def test_old_runs_are_deleted_but_not_that_of_the_served_drafter(world):
    world.tune()
    world.on_new = UNCLEAR
    for _ in range(KEPT_RUNS + 2):
        world.tune(50)
    assert sorted(path.name[-1] for path in world.folder.path.glob("round-*")) == ["1", "4", "5", "6"]
    assert len(world.outcomes()) == 6


def test_a_failed_round_is_reported_and_a_schedule_goes_on(world, monkeypatch, capsys):
    errors = [RunFailed("The disk is full."), RetryableError("No answer."), None, Killed()]

    def train(config):
        world.recorded += 50
        if error := errors.pop(0):
            raise error
        world.train(config)

    monkeypatch.setattr(loop, "train", train)
    began = world.now
    with pytest.raises(Killed):
        tune(world.config, URL, world.traffic, every="1h")
    assert world.outcomes() == [Outcome.FAILED, Outcome.FAILED, Outcome.KEPT, Outcome.TRAINING]
    assert [one.requests for one in world.folder.read().rounds] == [100, 150, 200, 50]
    assert world.now - began == pytest.approx(3 * 3600)
    assert capsys.readouterr().err == "draftline: The disk is full.\ndraftline: No answer.\n"


def test_a_round_whose_folder_was_deleted_is_given_up_and_its_traffic_is_taken_again(world, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(loop, "train", Mock(side_effect=Killed))
        world.tune()
    shutil.rmtree(world.folder.run(1).path)
    assert world.tune() == [Outcome.FAILED, Outcome.KEPT]
    assert world.folder.read().rounds[1].requests == 100


def test_after_a_swap_back_a_round_takes_all_that_the_served_drafter_has_not_learnt(world):
    world.tune()
    world.new_length = 4.0
    assert world.tune(50) == [Outcome.KEPT] * 2
    world.swap(world.drafter(1), URL)
    world.tune(40)
    assert [one.requests for one in world.folder.read().rounds] == [100, 50, 90]


def test_rounds_that_keep_failing_do_not_pile_up(world, monkeypatch):
    monkeypatch.setattr(loop, "train", Mock(side_effect=RunFailed("The disk is full.")))
    for _ in range(KEPT_RUNS + 4):
        with pytest.raises(RunFailed):
            world.tune()
    assert len(list(world.folder.path.glob("round-*"))) == KEPT_RUNS + 1


def test_an_interrupted_round_starts_again_only_if_its_recipe_has_changed(tmp_path, dense, capsys):
    run, traffic = RunFolder(tmp_path / "run"), tmp_path / "run/traffic.jsonl"
    config = small_request(tmp_path, dense, data={"files": [str(traffic)]})
    run.checkpoint(5).mkdir(parents=True)
    (run.checkpoint(5) / "manifest.json").touch()
    traffic.touch()
    write_request(config)
    write_request(config.with_values({"server.port": 1234}))
    assert run.checkpoints()
    assert load_config(write_request(config.with_values({"train.passes": 3}))).train.passes == 3
    assert {path.name for path in run.path.iterdir()} == {"traffic.jsonl", "request.yaml"}
    assert "starts again, because train.passes changed" in capsys.readouterr().out


def test_too_little_traffic_is_explained_if_the_server_does_not_record_there(world, monkeypatch, capsys):
    world.recorded = 0
    assert world.tune() == []
    assert "The server is not recording" in capsys.readouterr().out
    recording = Recording(folder="/elsewhere", share=1, quota=1, requests={})
    monkeypatch.setattr(
        loop, "server_status", lambda url: world.status(url).model_copy(update={"recording": recording})
    )
    world.tune()
    assert "The server records to /elsewhere" in capsys.readouterr().out


def test_a_command_that_names_no_run_finds_a_round(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (run := TuningFolder.of(tmp_path / "runs/model").run(1)).path.mkdir(parents=True)
    run.status.path.touch()
    assert RunFolder.find(None) == run


def test_a_second_command_on_the_same_traffic_is_refused(world, tmp_path, dense, monkeypatch):
    other = small_request(tmp_path / "other", dense)
    monkeypatch.setattr(loop, "train", lambda _: tune(other, URL, world.traffic))
    with pytest.raises(BadInput, match=r"Another `draftline tune` is using .*traffic"):
        world.tune()


def test_another_target_a_missing_folder_and_a_damaged_history_are_refused(world, tmp_path, hybrid):
    with pytest.raises(BadInput, match=r"whose weights are not target\.model's"):
        tune(small_request(tmp_path, hybrid), URL, world.traffic)
    with pytest.raises(BadInput, match="absent is not a folder"):
        tune(world.config, URL, tmp_path / "absent")
    world.folder.history.write_text(json.dumps({"format": 2}))
    with pytest.raises(BadInput, match="written by a newer draftline"):
        world.tune()


def test_a_rounds_config_keeps_the_served_shape_and_leaves_the_served_port(tmp_path, dense):
    target, folder = read_target(str(dense)), TuningFolder(tmp_path / "tuning")
    start = save_random_drafter(tmp_path / "published", target)
    sections = {"drafter": {"architecture": "dspark"}, "server": {"port": 8000}, "data": {"top_k": 5}}
    sampling = {"temperature": 0.7, "top_k": 20}
    this = Round(
        number=1, started_at=time.time(), cursor={}, requests=1, previous=start, start=start, sampling=sampling
    )
    config = round_config(small_request(tmp_path, dense, **sections), target, folder, this)
    shape = {"architecture": "dflash", "block_size": 4, "windows": (12, None), "causal": (False, False)}
    assert config.drafter.model_dump(exclude_unset=True) == {"init": start, **shape}
    assert config.server.port != 8000
    assert (config.data.temperature, config.data.top_k) == (0.7, 5)
    assert Path(*config.data.files) == folder.traffic(1)
    assert [source.path for source in config.data.replay_files] == ["sample:code"]


def test_durations():
    assert list(map(parse_duration, ("90s", "1h30m", "0.5d"))) == [90, 5400, 43200]
    for text in ("", "6", "-1h", "0s", "1 hour", "999d", "nanh"):
        with pytest.raises(BadInput, match="--every"):
            parse_duration(text)
