from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import some_settings
from draftline.data.schedule import Schedule
from draftline.train.loop import learning_rate

lengths = st.lists(st.integers(1, 100), min_size=1, max_size=40).map(np.array)
settings = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 5),
        "epochs": st.integers(1, 3),
        "passes": st.integers(1, 5),
        "batch_tokens": st.integers(1, 400),
        "window_tokens": st.integers(1, 3000),
    }
)


def make(lengths, **settings):
    return Schedule(np.arange(len(lengths)), lengths, **settings)


def all_steps(schedule):
    return [schedule.visits(step) for step in range(1, schedule.steps + 1)]


@given(lengths, settings)
def test_each_document_arrives_once_an_epoch_and_is_visited_once_a_pass(lengths, settings):
    schedule = make(lengths, **settings)
    steps = all_steps(schedule)
    visits = Counter((visit.document, visit.pass_index) for step in steps for visit in step)
    assert visits == {(d, p): settings["epochs"] for d in range(len(lengths)) for p in range(settings["passes"])}
    assert all(len(step) == 1 or sum(lengths[v.document] for v in step) <= settings["batch_tokens"] for step in steps)
    assert schedule.target_tokens(schedule.steps) == settings["epochs"] * lengths.sum()
    assert steps == all_steps(make(lengths, **settings))


@given(lengths, settings, st.none() | st.integers(1, 30))
def test_what_is_held_fits_the_window_and_is_what_later_steps_use(lengths, settings, max_steps):
    schedule = make(lengths, **settings, max_steps=max_steps)
    used = [{visit.arrival for visit in step} for step in all_steps(schedule)]
    held = []
    for done in range(schedule.steps):
        so_far, later = set().union(*used[: done + 1]), set().union(*used[done:])
        assert schedule.arrivals_after(done).tolist() == sorted(later)
        assert schedule.target_tokens(done + 1) == schedule.tokens[list(so_far)].sum()
        assert so_far == set(range(len(so_far))), "first uses must be in the order of asking"
        held.append(schedule.tokens[list(so_far & later)].sum())
    assert schedule.peak(schedule.tokens) == max(held)
    assert max(held) <= settings["window_tokens"] + lengths.max() + max(settings["batch_tokens"], lengths.max())


def test_replays_are_spread_over_the_window_and_mixed_with_new_documents():
    schedule = make(np.full(2000, 10), seed=0, epochs=1, passes=4, batch_tokens=400, window_tokens=2000)
    middle = all_steps(schedule)[50:150]
    assert all(5 <= sum(visit.pass_index == 0 for visit in step) <= 15 for step in middle)
    # The window is 200 arrivals, which is 20 steps, and the last pass falls in its last third.
    assert np.mean((schedule.last_step - schedule.first_step)[500:1500]) == pytest.approx(20 * 5 / 6, abs=0.5)


def test_max_steps_cuts_the_order_and_does_not_change_it():
    settings = {"seed": 0, "epochs": 2, "passes": 3, "batch_tokens": 90, "window_tokens": 200}
    whole, cut = (all_steps(make(np.arange(1, 40), **settings, max_steps=limit)) for limit in (None, 7))
    assert cut == whole[:7]


def test_the_learning_rate_warms_up_and_follows_a_cosine():
    rates = [
        learning_rate(some_settings(train={"lr": 1.0, "warmup_share": 0.04}).train, step, 99) for step in range(1, 100)
    ]
    assert rates[:4] == [0.25, 0.5, 0.75, 1.0]
    assert rates[51] == pytest.approx(0.5)
    assert 0 < rates[-1] < 0.001


def test_the_linear_schedule_falls_in_equal_steps_to_zero_after_the_last():
    config = some_settings(train={"lr": 1.0, "warmup_share": 0.25, "schedule": "linear"}).train
    rates = [learning_rate(config, step, 8) for step in range(1, 10)]
    assert rates == pytest.approx([1 / 2, *(sevenths / 7 for sevenths in range(7, -1, -1))])
