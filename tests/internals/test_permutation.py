"""Computed shuffles are permutations, are well mixed, and never change."""

from collections import Counter
from math import factorial

import numpy as np
import pytest
from scipy import stats

from tdfs.permutation import Permutation

UNLIKELY = 1e-4


def order(length, *seed):
    return Permutation(length, *seed)[np.arange(length)]


def assert_uniform(values, kinds):
    assert stats.chisquare(np.bincount(values, minlength=kinds)).pvalue > UNLIKELY


@pytest.mark.parametrize("length", [0, 1, 2, 3, 1023, 1024, 1025, 2048, 2049, 4096, 70_001])
def test_each_number_comes_once(length):
    assert sorted(order(length, 7)) == list(range(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_few_are_equally_likely(length):
    counts = Counter(tuple(order(length, seed)) for seed in range(2400))
    assert len(counts) == factorial(length)
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


@pytest.mark.parametrize("length", [16, 1024, 1025, 2049, 10**10])
@pytest.mark.slow
def test_over_seeds_neighbours_land_anywhere_and_independently(length):
    first, second, last = np.array(
        [Permutation(length, seed)[np.array([0, 1, length - 1])] for seed in range(800)]
    ).T
    for landed in (first, last):
        assert_uniform(landed * 8 // length, 8)
        assert_uniform(landed % 8, 8)
    gaps = (second - first) % length - 1
    assert_uniform(gaps * 5 // (length - 1), 5)


@pytest.mark.parametrize("length", [1024, 1025, 2049, 100_000])
def test_within_an_order_nothing_predicts_a_number(length):
    numbers, other = order(length, 1, 0), order(length, 0, 1)
    for hint in (np.arange(length), np.roll(numbers, 1), np.roll(numbers, 32), other):
        assert_uniform(numbers * 4 // length * 4 + hint * 4 // length, 16)
        assert_uniform(numbers % 4 * 4 + hint % 4, 16)


def test_orders_are_pinned():
    assert order(10, 0).tolist() == [3, 2, 7, 6, 4, 8, 9, 5, 1, 0]
    assert order(1025, "a", 1)[:6].tolist() == [662, 808, 132, 119, 803, 784]
    assert Permutation(10**10, 3)[np.arange(3)].tolist() == [5169471414, 245646171, 9367149698]
