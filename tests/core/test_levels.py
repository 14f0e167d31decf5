"""The remote engine's control laws, against a model of a link. No socket and no clock is used."""

import pytest

from gds_store import _core

MB = 1e6


def settle(level, link, connection, periods=60):
    """The level after each period, with more requests waiting all the time."""
    values = []
    for _ in range(periods):
        level.observe(min(link, level.value * connection), level.value, level.value * 0.9, True)
        values.append(level.value)
    return values


def test_it_grows_while_that_pays_up_to_its_most():
    assert set(settle(_core.Level(), 1e12, 80 * MB)) == {256}


def test_it_goes_back_from_a_growth_that_gave_nothing():
    first, values = _core.Level().value, settle(_core.Level(), 1250 * MB, 80 * MB)
    assert min(values) == first
    assert values.count(first) > 0.8 * len(values)


def test_it_shrinks_on_a_full_link_and_keeps_that_full():
    values = settle(_core.Level(), 12.5 * MB, 80 * MB)
    assert 4 <= min(values) <= max(values[10:]) <= 12


def test_connections_that_are_slow_each_are_kept():
    first, values = _core.Level().value, settle(_core.Level(), 1e12, 0.5 * MB)
    assert values.count(first) > 0.8 * len(values)


def test_short_requests_are_not_taken_for_a_full_link():
    level = _core.Level()
    first = level.value
    for _ in range(5):
        level.observe(10 * MB, first, 1, False)
    assert level.value == first


def test_stalled_bodies_are_not_taken_for_a_full_link():
    level = _core.Level()
    first = level.value
    level.observe(0, 8, 8, False)
    assert level.value == first


def test_it_waits_for_the_requests_of_a_higher_level_to_end():
    level = _core.Level()
    first = level.value
    for _ in range(5):
        level.observe(12.5 * MB, first, first, True)
    assert level.value == first // 2


def test_it_gives_way_to_a_server_and_recovers():
    level = _core.Level()
    for _ in range(20):
        level.push_back()
    assert level.value == 4
    assert settle(level, 1e12, 80 * MB, periods=15)[-1] == 256


def hedging(wait, requests=0):
    law = _core.Hedging()
    for seconds in (wait, wait, 100 * wait):
        law.count_wait(0, seconds)
    for _ in range(requests):
        law.count_request()
    return law


@pytest.mark.parametrize(
    ("wait", "silent", "late"),
    [(0.04, 0.11, False), (0.04, 0.13, True), (0.001, 0.5, False), (0.001, 1.1, True)],
)
def test_a_request_is_late_after_three_usual_waits_of_a_far_server(wait, silent, late):
    assert hedging(wait).is_late(0, silent, silent) == late


def test_a_server_that_is_slow_for_all_gets_no_second_requests():
    (law := hedging(0.04)).count_wait(9.96, 0.04)
    assert not law.is_prompt_since(10)
    law.count_wait(10, 0.5)
    assert not law.is_prompt_since(10)
    law.count_wait(9.99, 0.05)
    assert law.is_prompt_since(10)


def test_nothing_is_late_at_an_unknown_server():
    assert not _core.Hedging().is_late(0, 60, 60)


def test_a_body_that_trickles_is_late():
    (law := hedging(0.04)).count_body(8 << 20, 0.1)
    assert not law.is_late(40 << 20, 1.0, 0)
    assert law.is_late(4 << 20, 1.0, 0)


@pytest.mark.parametrize(("requests", "hedges"), [(9, 0), (10, 1), (129, 12), (100_000, 16)])
def test_second_requests_are_a_tenth_at_most(requests, hedges):
    law = hedging(0.04, requests)
    assert sum(law.spend(1) for _ in range(100)) == hedges


def test_none_is_sent_if_too_many_are_late():
    law = hedging(0.04, 40)
    assert [law.spend(late) for late in (5, 4, 4, 3)] == [False, True, False, True]
