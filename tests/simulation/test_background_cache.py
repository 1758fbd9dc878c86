"""The cache of solved backgrounds, and its ownership."""

from dataclasses import FrozenInstanceError

import pytest

from emsim.simulation import background_cache
from emsim.simulation.background_cache import BackgroundCache, SolvedBackground
from emsim.simulation.simulator import Simulator


def test_full_cache_evicts_least_recently_used_entry(monkeypatch):
    monkeypatch.setattr(background_cache, "_MAX_ENTRY_COUNT", 2)
    cache, background = BackgroundCache(), SolvedBackground([])
    for digest in "abac":
        cache.put((digest, None, False), background)
    assert [cache.get((digest, None, False)) for digest in "abc"] == [background, None, background]


def test_temporary_directory_is_deleted_with_cache():
    cache = BackgroundCache()
    directory = cache.temporary_directory
    assert directory.is_dir()
    del cache
    assert not directory.exists()


def test_simulators_are_immutable_and_have_separate_default_caches():
    simulator = Simulator(1)
    assert simulator.background_cache is not Simulator(1).background_cache
    with pytest.raises(FrozenInstanceError):
        simulator.threads = 2
