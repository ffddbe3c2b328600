from mldev.engines.patience import Patience


def test_first_runs_get_longer_until_one_finishes_and_hangs_cannot_stretch_that_for_ever():
    patience, limits = Patience(), []
    for seconds, finished in [(1, False), (2, False), (3, True), (1000, False), (1, True)]:
        limits.append(patience.limit(is_first=True))
        patience.note_run(seconds, is_first=True, finished=finished)
    assert [*limits, patience.limit(is_first=True)] == [0, 2, 4, 6, 48, 2]


def test_a_later_run_gets_twice_the_longest_but_no_more_than_a_restart_takes():
    patience, limits = Patience(), []
    patience.note_load(10)
    patience.note_run(5, is_first=True, finished=True)
    for seconds, finished in [(2, True), (1, True), (100, False), (100, True)]:
        patience.note_run(seconds, is_first=False, finished=finished)
        limits.append(patience.limit(is_first=False))
    assert limits == [4, 4, 4, 15]


def test_a_load_gets_twice_the_last_and_twice_that_after_each_round_of_cuts():
    patience = Patience()
    assert patience.load_limit == float("inf")
    patience.note_load(3)
    for limit in 6, 6, 12:
        patience.note_cut_load(limit)
    assert patience.load_limit == 24
    patience.note_load(5)
    assert patience.load_limit == 10
