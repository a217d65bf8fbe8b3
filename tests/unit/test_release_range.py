"""The search behind `support`, and the specifier that it gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlc_matrix.analysis.release_range import MAX_RUNS_WITHOUT_PASS, RangeSearch, Verdict, build_specifier

RELEASES = [Version(f"{major}.{minor}.{patch}") for major in (1, 2) for minor in range(20) for patch in range(3)]


def search(judge, start, releases=RELEASES):
    """Run the search to its end, without the checks inside the range."""
    found = RangeSearch(releases, verdicts := {})
    while True:
        if not found.passing:
            release = found.choose_start([start])
        elif edge := found.find_open_edge():
            release = found.choose_at_edge(edge[0], ())
        else:
            release = found.choose_beyond()
        if release is None:
            return found
        assert release not in verdicts
        verdicts[release] = judge(release)


def passing_in(specifier, otherwise=Verdict.FAILS):
    return lambda release: Verdict.PASSES if release in SpecifierSet(specifier) else otherwise


def summarize(found):
    return build_specifier(found.releases, {*found.passing, *found.list_assumed()})


@settings(max_examples=50)
@given(st.lists(st.sampled_from(RELEASES), min_size=3, max_size=3).map(sorted))
def test_one_range_is_found_exactly_in_few_runs(releases):
    oldest, start, newest = releases
    found = search(passing_in(f">={oldest},<={newest}"), start)
    assert list(SpecifierSet(summarize(found)).filter(RELEASES)) == [r for r in RELEASES if oldest <= r <= newest]
    assert len(found.verdicts) <= 20


@settings(max_examples=50)
@given(st.lists(st.sampled_from(Verdict), min_size=1, max_size=14))
def test_whatever_the_verdicts_both_ends_ran_and_no_known_failure_is_allowed(verdicts):
    truth = dict(zip(RELEASES, verdicts, strict=False))
    found = search(truth.get, RELEASES[0], list(truth))
    assert bool(found.passing) == (Verdict.PASSES in verdicts)
    if found.passing:
        allowed = list(SpecifierSet(summarize(found)).filter(truth))
        assert truth[allowed[0]] is truth[allowed[-1]] is Verdict.PASSES
        assert all(found.verdicts.get(release, Verdict.PASSES) is Verdict.PASSES for release in allowed)
        neighbours = [r for r in truth if r < allowed[0]][-1:] + [r for r in truth if r > allowed[-1]][:1]
        assert all(found.verdicts[release] is not Verdict.PASSES for release in neighbours)


@settings(max_examples=50)
@given(st.sets(st.sampled_from(RELEASES[:12]), min_size=1))
def test_the_specifier_allows_exactly_the_supported_releases(supported):
    assert set(SpecifierSet(build_specifier(RELEASES, supported)).filter(RELEASES)) == supported


@pytest.mark.parametrize("specifier", [">=1.0.0,!=1.10.0,<1.18.0", ">=1.0.0,!=1.10.*,<1.18.0"])
def test_a_broken_release_or_series_is_not_taken_for_the_end(specifier):
    found = RangeSearch(RELEASES, {Version("1.9.2"): Verdict.PASSES, Version("1.10.0"): Verdict.FAILS})
    assert found.choose_beyond() == Version("1.10.1")
    for start in RELEASES[:30]:
        found = search(passing_in(specifier), start)
        assert (found.passing[0], found.passing[-1]) == (RELEASES[0], Version("1.17.2"))


def test_the_search_looks_past_untestable_releases():
    def judge(release):
        return Verdict.UNTESTABLE if release in SpecifierSet(">=1.10,<1.13") else passing_in("<1.15")(release)

    assert search(judge, Version("1.9.2")).passing[-1] == Version("1.14.2")


def test_the_search_gives_up_if_nothing_passes():
    assert len(search(lambda _: Verdict.FAILS, RELEASES[-1]).verdicts) == MAX_RUNS_WITHOUT_PASS
