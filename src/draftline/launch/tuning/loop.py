"""Takes a round from one state to the next. Each state is stored before it is acted on, so any kill is survived."""

import shlex
import time
from pathlib import Path

from draftline.config import Config
from draftline.data.split import MOST_HELD_OUT
from draftline.data.traffic import copy_new, is_from
from draftline.drafter.estimate import FEWEST_CONVERSATIONS
from draftline.errors import BadInput, DraftlineError, Stopped
from draftline.evaluation.verdict import Verdict
from draftline.jobs.defaults import bold_rate
from draftline.launch.tuning.training import clear_cache, may_be_bold, round_config, train
from draftline.launch.tuning.watch import IDLE_SECONDS, recent_tally, watch
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_length
from draftline.runs.tuning import Outcome, Round, TuningFolder
from draftline.serving.adviser import advice_on_run
from draftline.serving.plugin.protocol import Served, ServerStatus
from draftline.serving.swap import server_status, swap
from draftline.system.printable import printable
from draftline.system.storage import make_folder
from draftline.target.config import read_target
from draftline.target.identity import weights_identity

FEWEST_REQUESTS = round(FEWEST_CONVERSATIONS / MOST_HELD_OUT)  # Fewer can't spare enough for a verdict.
MOST_TOKENS = 4_000_000  # of responses in one round. The newest are taken.


class Loop:
    """Its caller holds the lock on the folder."""

    def __init__(self, config: Config, url: str, traffic: Path) -> None:
        self.config, self.url, self.traffic = config, url, traffic
        self.folder = TuningFolder.of(config.run_dir)
        self.history = self.folder.read()
        self.target = read_target(config.target_name, config.target.trust_remote_code, config.target.revision)

    def go_round(self) -> None:
        """Finishes a round that was interrupted, or else begins one."""
        self._check(status := server_status(self.url))
        self._delete_old_runs(status)  # Otherwise rounds that keep failing would pile up.
        self.judge_trial()
        interrupted = self.history.last(Outcome.TRAINING, Outcome.PASSED)
        if interrupted and not Path(interrupted.drafter or self.folder.run(interrupted.number).path).exists():
            self._fail(interrupted, BadInput("Its folder was deleted."))
        while this := self.history.last(Outcome.TRAINING, Outcome.PASSED) or self._begin(server_status(self.url)):
            if this.outcome == Outcome.TRAINING:
                self._train(this)
            if this.outcome == Outcome.PASSED:
                self._promote(this)
                self.judge_trial()
            if this.outcome != Outcome.TOO_BOLD:
                break
        if trial := self.history.last(Outcome.ON_TRIAL):
            _say(f"Round {trial.number} stays on trial, because the server has had too little traffic to judge it.")
        self._delete_old_runs(server_status(self.url))

    def _check(self, status: ServerStatus) -> None:
        if not is_from(self.target, status.target_weights):
            raise BadInput(f"The server at {self.url} serves {status.target}, whose weights are not target.model's.")
        if status.drafter and not status.drafters_folder:
            raise BadInput(
                f"The server at {self.url} allows no swaps. Start it with DRAFTLINE_DRAFTERS set to a folder."
            )

    def _begin(self, status: ServerStatus) -> Round | None:
        """A round needs enough traffic since the last one. It takes all that the served drafter has not learnt."""
        served, last = status.drafter, self.history.last(*{*Outcome} - {Outcome.FAILED})
        new = copy_new(self.traffic, last.cursor if last else {}, None, self.target)
        is_second_try = bool(last and last.outcome == Outcome.TOO_BOLD)
        if new.requests < FEWEST_REQUESTS and not is_second_try:
            left_out = f" Another {new.left_out:,} are damaged or another target's." * bool(new.left_out)
            _say(f"{self.traffic} has {new.requests} new requests, and a round needs {FEWEST_REQUESTS}.{left_out}")
            if not status.recording:
                _say("The server is not recording. Start it with DRAFTLINE_RECORD set to that folder.")
            elif status.recording.folder != str(self.traffic):
                _say(f"The server records to {status.recording.folder}, and not to that folder.")
            if not served and (first := self.history.last(Outcome.FIRST)):
                self._ask_for_restart(first)
            return None
        if trial := self.history.last(Outcome.ON_TRIAL):
            if not (served and trial.after):
                return None
            self._keep(trial, served)  # The live counters have not shown it to be worse.
            served = server_status(self.url).drafter
        number = self.folder.next_number(self.history)
        start = _original(served) if served else self.folder.drafter_to_start_with()
        origin = served.source if served else start
        since = next((one.cursor for one in self.history.rounds if origin and one.drafter == origin), {})
        make_folder(self.folder.run(number).path, "run.dir")
        taken = copy_new(self.traffic, since, self.folder.traffic(number), self.target, MOST_TOKENS)
        this = Round(
            number=number,
            started_at=time.time(),
            cursor=taken.cursor,
            requests=taken.requests,
            sampling=taken.sampling,
            previous=served.source if served else None,
            previous_copy=served.path if served else None,
            previous_promoted_with=served.promoted_acceptance_length if served else None,
            speculative_tokens=status.speculative_tokens if served else 0,
            start=start,
            is_bold=may_be_bold(self.config, start) and not is_second_try,
            before=recent_tally(status),
        )
        self.history.rounds.append(this)
        self.folder.write(self.history)
        left_out = f" It leaves out {taken.left_out:,}: too old, damaged or another target's." * bool(taken.left_out)
        _say(f"Round {number} trains on {taken.requests:,} requests, with {taken.output_tokens:,} tokens.{left_out}")
        return this

    def _train(self, this: Round) -> None:
        run = self.folder.run(this.number)
        try:
            train(round_config(self.config, self.target, self.folder, this))
        except DraftlineError as error:
            if isinstance(error, Stopped) or (run.checkpoints() and not run.diverged.exists()):
                advice = f"The same command resumes round {this.number}. To give it up, delete {run.path}."
                raise error.with_parts(cause=f"{error.cause} {advice}") from None
            self._fail(this, error)
            raise
        verdict = Verdict.read(run.verdict) if run.verdict.exists() else None
        this.drafter = str(run.trained_drafter())
        this.verdict = verdict.as_status()["verdict_text"] if verdict else None
        clear_cache(self.folder, run)
        forgets = verdict and verdict.outcome in ("mixed", "worse")
        if forgets and this.is_bold and run.read_settings().train.lr == bold_rate(self.target):
            self._close(this, Outcome.TOO_BOLD, f"The next round is more cautious. The verdict: {this.verdict}")
        elif not verdict or verdict.outcome != "better":
            self._close(this, Outcome.NOT_BETTER, f"The server is left as it is. The verdict: {this.verdict}")
        elif this.previous:
            this.outcome = Outcome.PASSED
            self.folder.write(self.history)
        else:
            self._close(this, Outcome.FIRST, f"The server's first drafter is {this.drafter}.")
            self._ask_for_restart(this)

    def _ask_for_restart(self, first: Round) -> None:
        advice = advice_on_run(self.folder.run(first.number))
        if not advice:  # Its folder has been deleted.
            return
        if not advice.serves_drafter:
            _say(f"The server has no drafter, and {first.drafter} is not yet worth a restart. {advice.reason}")
            return
        _say(
            f"{advice.method}\n\n{advice.speeds()}\n\n"
            "The server has no drafter, so it needs one restart. Later drafters are swapped in. Start `draftline "
            f"serve-drafter` again, or add this to your own line for vLLM {advice.line.oldest_vllm} or later:\n\n"
            f"  {shlex.join(advice.line.additions)}\n"
        )

    def _promote(self, this: Round) -> None:
        assert this.drafter
        status = server_status(self.url)
        if status.drafter and status.drafter.source == this.previous:
            this.before = recent_tally(status) or this.before
            self.folder.write(self.history)
            promised = _held_out_length(self.folder.run(this.number), Path(this.drafter), status.speculative_tokens)
            try:
                status = swap(this.drafter, self.url, promoted_acceptance_length=promised)
            except BadInput as refusal:
                self._fail(this, refusal)
                raise
        if not status.drafter or status.drafter.source != this.drafter:
            self._close(this, Outcome.REPLACED, "The server's drafter has changed since the round began, and stays.")
            return
        this.outcome, this.swapped_at = Outcome.ON_TRIAL, status.drafter.swapped_at
        self.folder.write(self.history)
        _say(f"Swapped in {this.drafter}. Watching the server's counters.")

    def judge_trial(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Keeps or rolls back the drafter that is on trial, if the traffic suffices to judge it."""
        if not (this := self.history.last(Outcome.ON_TRIAL)):
            return
        served = server_status(self.url).drafter
        if not served or served.source != this.drafter:
            was_rolled_back = served and served.source == this.previous
            self._close(this, Outcome.ROLLED_BACK if was_rolled_back else Outcome.REPLACED, "It is no longer served.")
            return
        if not this.before:
            self._close(this, Outcome.KEPT, "The previous drafter had no traffic to compare it with.")
            return
        tally, is_worse = watch(self.url, served.path, this.before, idle_seconds)
        this.after = tally or this.after
        self.folder.write(self.history)
        if is_worse:
            self._roll_back(this, served)
        elif is_worse is not None:
            self._keep(this, served)

    def _keep(self, this: Round, served: Served) -> None:
        assert this.after
        swap(served.path, self.url, promoted_acceptance_length=this.after.acceptance_length)
        self._close(this, Outcome.KEPT, _live_figures(this))

    def _roll_back(self, this: Round, served: Served) -> None:
        """The traffic may have become harder since the swap. So the previous drafter is watched in its turn."""
        assert this.previous_copy and this.drafter and this.after
        back = swap(this.previous_copy, self.url, promoted_acceptance_length=this.previous_promoted_with).drafter
        assert back
        self._close(this, Outcome.ROLLED_BACK, _live_figures(this))
        again, is_worse_still = watch(self.url, back.path, this.after)
        if is_worse_still:
            _say("The previous drafter does worse still, so it is the traffic that has changed.")
            swap(this.drafter, self.url, promoted_acceptance_length=this.after.acceptance_length)
            this.before = again
            self._close(this, Outcome.KEPT, _live_figures(this))

    def _fail(self, this: Round, error: DraftlineError) -> None:
        this.error = error.cause
        self._close(this, Outcome.FAILED, "The server is left as it is, and the next round takes this traffic too.")

    def _close(self, this: Round, outcome: Outcome, reason: str) -> None:
        this.outcome = outcome
        self.folder.write(self.history)
        _say(f"Round {this.number}: {outcome}. {reason}")

    def _delete_old_runs(self, status: ServerStatus) -> None:
        in_use = [status.command_line_drafter, status.drafter.source if status.drafter else None]
        if trial := self.history.last(Outcome.ON_TRIAL):  # After a rollback, the next round replays from that run.
            in_use.append(trial.previous)
        self.folder.delete_old_runs(self.history, set(filter(None, in_use)))


def _original(served: Served) -> str:
    """The server has a copy. If the original is still the same, it is the better start: its run has the old data."""
    original, copy = (weights_identity(name) if Path(name).is_dir() else None for name in (served.source, served.path))
    return served.source if original and copy in (None, original) else served.path


def _held_out_length(run: RunFolder, drafter: Path, speculative_tokens: int) -> float | None:
    """A server may draft fewer tokens than the block that validation scores."""
    lengths = by_length(run.metrics.validations().get(run.step_in(drafter) or 0, {}))
    return lengths[: speculative_tokens + 1][-1] if lengths else None


def _live_figures(this: Round) -> str:
    assert this.before and this.after
    return (
        f"Its live acceptance length is {this.after.acceptance_length:.2f} over {this.after.rounds:,} rounds, "
        f"and the previous drafter's is {this.before.acceptance_length:.2f}."
    )


def _say(text: str) -> None:
    print(printable(text), flush=True)
