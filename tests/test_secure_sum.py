import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy import stats

from brainib_client.keys import SiteKeys
from brainib_core.protocol.identity import Card
from brainib_core.protocol.secure_sum import Masks
from hospitals import approve, training

KEYS = [
    SiteKeys(name=f"site-{at}", **dict.fromkeys(("signing", "agreement", "node", "secret"), f"{at:02x}" * 32))
    for at in range(1, 7)
]


def masked(keys, vectors, context=b"round"):
    roster = [key.card for key in keys]
    replies = (
        Masks(key.agreement_key, roster).apply(v.tobytes(), context) for key, v in zip(keys, vectors, strict=True)
    )
    return np.array([np.frombuffer(reply, "<i8") for reply in replies])


@given(st.integers(2, 6), st.sampled_from([1, 8_191, 8_192, 20_000]), st.integers(0, 9))
def test_masks_cancel_exactly_over_the_roster_and_over_nothing_less(sites, length, seed):
    vectors = np.random.default_rng(seed).integers(-(2**53), 2**53, (sites, length))
    replies = masked(KEYS[:sites], vectors)
    np.testing.assert_array_equal(replies.sum(axis=0), [*vectors.sum(axis=0), 0])
    assert (replies[1:].sum(axis=0) != [*vectors[1:].sum(axis=0), 0]).all()


def test_a_masked_reply_is_indistinguishable_from_noise():
    values = np.rint(np.sin(np.arange(200_000) / 50) * 2**30).astype(np.int64)
    values[100_000:] = 0  # A site's own fold.
    reply, other = (masked(KEYS[:4], [values] * 4, context)[0, :-1] for context in (b"round 1", b"round 2"))
    for words in (reply, reply - other):
        octets = words.view(np.uint8).reshape(-1, 8)
        assert min(stats.chisquare(np.bincount(column, minlength=256)).pvalue for column in octets.T) > 1e-3
        assert stats.kstest(words / 2**64 + 0.5, "uniform").pvalue > 1e-3
        assert stats.pearsonr(words / 2**64, values).pvalue > 1e-3
        assert stats.pearsonr(words[1:] / 2**64, words[:-1] / 2**64).pvalue > 1e-3


def test_masks_are_bound_to_the_run_the_round_and_the_weights(hospitals):
    def total(questions):
        return sum(
            hospitals.ask(*question, site=site) for question, site in zip(questions, hospitals.sites, strict=True)
        )

    first, second = hospitals.propose(), hospitals.propose()
    for site in hospitals.sites:
        approve(site, first), approve(site, second)
    usual = [(first, training(first))] * 3
    assert total([*usual, usual[0]])[-1] == 0
    assert total([*usual, (second, training(second))])[-1] != 0
    assert total([*usual, (first, training(first, 2))])[-1] != 0
    assert total([(first, training(first, 3))] * 3 + [(first, training(first, 3, seed=1))])[-1] != 0


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"agreement_key": KEYS[1].card.agreement_key}, {"agreement_key": "0" * 64}]
)
def test_an_altered_card_is_refused(change):
    with pytest.raises(ValidationError):
        Card.model_validate(KEYS[0].card.model_dump() | change)
