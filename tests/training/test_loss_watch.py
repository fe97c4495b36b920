"""What counts as a divergence, on seeded curves of each kind."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pytest

from oellm.training.watching.first_layer import first_layer
from oellm.training.watching.loss_watch import Diverged, LossWatch, WatchSettings

STEPS = 1500
STEP = np.arange(1, STEPS + 1)
EVENT = 600  # The step at which something happens.
SINCE = np.maximum(STEP - EVENT, 0)
AFTER = STEP >= EVENT
VOCABULARY = 50_000
SEEDS = range(20)


@dataclass
class Curve:
    losses: np.ndarray
    mix_changes: tuple = ()
    settles_until: int = 0

    def watch(self, state=None, stops=True):
        settings = WatchSettings(stops, None, STEPS, VOCABULARY, self.settles_until)
        state = state or LossWatch.new_state(1)
        return LossWatch(settings, lambda step: str(sum(step >= each for each in self.mix_changes)), state)

    def verdict(self, resumes_every=STEPS, stops=True):
        """The step at which the run is ended or None, the onset, and the steps that are marked as spikes."""
        watch, spikes = self.watch(stops=stops), []
        for step, loss in enumerate(self.losses.tolist(), 1):
            if watch.add(step, loss):
                spikes.append(step)
            try:
                watch.require_no_divergence(step)
            except Diverged:
                return step, watch.onset, spikes
            if step % resumes_every == 0:
                watch = self.watch(json.loads(json.dumps(watch.state())), stops)
        return None, watch.onset, spikes


def learning(random, noise=0.03):
    return 2.8 + (math.log(VOCABULARY) - 2.8) / (1 + STEP / 30) ** 0.8 + random.normal(0, noise, STEPS)


def steady(random):
    return Curve(learning(random))


def short_spikes(random):
    return Curve(learning(random) + 6 * (random.random(STEPS) < 0.02))


def long_spike(random):
    return Curve(learning(random) + AFTER * random.uniform(3, 8) * np.exp(-SINCE / random.uniform(20, 250)))


def repeated_spikes(random):
    return Curve(learning(random) + (STEP > 200) * (STEP < 1400) * (STEP % 200 < 60) * 4)


def small_batch(random):
    return Curve(np.abs(learning(random, noise=random.uniform(0.3, 1.2))))


def small_batch_of_long_documents(random):
    """Each document lasts some steps, and has a difficulty of its own."""
    return Curve(learning(random, 0.2) + np.repeat(random.normal(0, 0.6, STEPS), random.integers(1, 30, STEPS))[:STEPS])


def one_easy_document(random):
    return Curve(learning(random, 0.2) - 2.8 * AFTER * (SINCE < 30))


def two_sources_in_turn(random):
    return Curve(learning(random) + 3 * (random.random(STEPS) < random.uniform(0.1, 0.9)))


def harder_mix(random):
    return Curve(learning(random) + AFTER * random.uniform(2, 9), mix_changes=(EVENT,))


def easier_mix_for_a_while(random):
    return Curve(learning(random) - 2.5 * AFTER * (SINCE < 400), mix_changes=(EVENT, EVENT + 400))


def epochs(random):
    """The loss drops as an epoch begins, and creeps back until it ends."""
    return Curve(learning(random) - (STEP // 300) * 0.4 - (STEP >= 300) * 0.8 * (1 - STEP % 300 / 300))


def warming_trained_weights(random):
    bump = random.uniform(0.5, 3) * np.minimum(STEP / EVENT, 1) * np.exp(-SINCE / 2000)
    return Curve(2.2 + bump + random.normal(0, 0.03, STEPS), settles_until=EVENT)


def memorised(random):
    bursts = (STEP % 250 > 150) * random.uniform(0.1, 1.5)
    return Curve((math.log(VOCABULARY) * np.exp(-STEP / 40) + 1e-4 + bursts) * random.lognormal(0, 0.3, STEPS))


def starts_far_worse_than_guessing(random):
    return Curve(learning(random) + 200 * np.exp(-STEP / 150) * random.lognormal(0, 0.1, STEPS))


SOUND = [
    *(steady, short_spikes, long_spike, repeated_spikes, small_batch, small_batch_of_long_documents, one_easy_document),
    *(two_sources_in_turn, harder_mix, easier_mix_for_a_while, epochs, warming_trained_weights, memorised),
    starts_far_worse_than_guessing,
]


def collapse(random):
    return Curve(np.where(AFTER, 7.5 + 4 * np.exp(-SINCE / 10) + random.normal(0, 0.05, STEPS), learning(random)))


def noisy_collapse(random):
    return Curve(learning(random, noise=0.5) + 4 * AFTER)


def slow_climb(random):
    return Curve(learning(random) + SINCE * random.uniform(0.005, 0.02))


def chaos(random):
    return Curve(learning(random) + AFTER * random.lognormal(2, 1, STEPS))


def collapse_before_a_new_mix(random):
    return Curve(collapse(random).losses, mix_changes=(EVENT + 40,))


def collapse_after_a_new_mix(random):
    return Curve(collapse(random).losses, mix_changes=(EVENT - 40,))


def trained_weights_are_destroyed(random):
    return Curve(2.2 + 5.5 * AFTER + random.normal(0, 0.03, STEPS), settles_until=1000)


DIVERGING = [collapse, noisy_collapse, slow_climb, chaos, collapse_before_a_new_mix, collapse_after_a_new_mix]
DIVERGING += [trained_weights_are_destroyed]


@pytest.mark.parametrize("kind", SOUND)
def test_these_are_no_divergence(kind):
    assert [seed for seed in SEEDS if kind(np.random.default_rng(seed)).verdict()[0]] == []


@pytest.mark.parametrize("kind", DIVERGING)
def test_these_are_stopped_and_their_onset_is_found(kind):
    for seed in SEEDS:
        step, onset, spikes = kind(np.random.default_rng(seed)).verdict()
        is_slow = kind is slow_climb
        assert step and EVENT + 100 <= step <= EVENT + (600 if is_slow else 260), seed
        assert EVENT - 10 <= onset <= EVENT + (130 if is_slow else 3), seed
        assert step in spikes


def test_a_run_that_is_worse_than_guessing_from_its_start_is_stopped():
    step, onset, _ = Curve(np.where(STEP == 1, 10.9, 30.0)).verdict()
    assert onset == 2 and 100 <= step <= 120


@pytest.mark.parametrize("steps_left", [4, 50])
def test_a_run_that_ends_far_above_its_best_fails_unless_the_key_is_off(steps_left):
    curve = Curve(learning(np.random.default_rng(0)) + 4 * (STEPS - steps_left < STEP))
    assert curve.verdict()[:2] == (STEPS, STEPS - steps_left + 1)
    assert curve.verdict(stops=False)[:2] == (None, STEPS - steps_left + 1)


def test_spikes_are_marked_and_noise_is_not():
    losses = learning(np.random.default_rng(0), noise=0.1)
    losses[[299, 799, 800]] += 1.5
    assert Curve(losses).verdict()[2] == [300, 800, 801]


def test_a_steep_fall_is_no_spike():
    assert Curve(np.interp(STEP, [10, 20, STEPS], [10.8, 3.0, 2.5])).verdict()[2] == []


@pytest.mark.parametrize("kind", [long_spike, slow_climb, collapse_before_a_new_mix, warming_trained_weights])
def test_resuming_changes_nothing(kind):
    curve = kind(np.random.default_rng(0))
    assert curve.verdict(resumes_every=7) == curve.verdict()


def sampled(**series):
    """Lines of steps 100, 200, ..., the newest first. A name is a figure and a block, as in `activation_0`."""
    lines = {}
    for name, values in series.items():
        figure, _, block = name.rpartition("_")
        for number, value in enumerate(values, 1):
            line = lines.setdefault(number, {"step": 100 * number, "layers": {}})
            line["layers"].setdefault(figure, {})[block] = value
    return list(lines.values())[::-1]


def test_the_first_layer_is_the_earliest_whose_rise_lasts():
    lines = sampled(
        activation_0=[0.01, 0.1, 0.5, 1, 1, 1, 1, 1, 1, 900],  # It grew early in the run, as all do, and again late.
        activation_1=[1, 1, 1, 1, 1, 9, 1, 1, 1, None],  # It came back.
        attention_logit_2=[9, 9, 9, 9, 9, 10, 12, 50, 400, 900],
        gradient_0=[1, 1, 1, 1, 1, 1, 1, 99, 99, 99],  # It follows from the later block's.
    )
    assert (
        str(first_layer(lines, onset=950))
        == "Block 2 went first: its largest attention logit rose from 12 to 50 by step 800."
    )
    assert first_layer(sampled(activation_0=[1, 1, 2, 2]), onset=350) is None
