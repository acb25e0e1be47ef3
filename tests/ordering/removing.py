"""A pytest plugin that runs the tests with every wait in place, and then again without each wait in turn.

It all happens in one session, so torch is imported once. The outcome is written to `outcome.json`.
"""

import json
from collections import defaultdict
from pathlib import Path

from _pytest.runner import runtestprotocol

from tests import ranks
from tests.ordering import switch

HANG_SECONDS = 20  # Without a wait, ranks may hang. That is a failure too, and the usual deadline is slow to say so.


def pytest_runtestloop(session):
    assert not session.testsfailed, "The tests could not be collected."
    tests_reaching = _find_tests_reaching_each_wait(session.items)
    ranks.DEADLINE_SECONDS = HANG_SECONDS
    outcome = []
    for number in range(len(switch.states)):
        tests = tests_reaching[number]
        outcome.append({"reached_by": len(tests), "missed_by": _first_to_miss(number, tests)})
    Path("outcome.json").write_text(json.dumps(outcome))
    return True


def _find_tests_reaching_each_wait(tests):
    """Only those can notice that it is gone. The quickest come first."""
    seconds = {}
    tests_reaching = defaultdict(list)
    for test in tests:
        switch.reset()
        reports = _run(test)
        for report in reports:
            assert not report.failed, f"{test.nodeid} fails with every wait in place:\n{report.longreprtext}"
        seconds[test] = sum(report.duration for report in reports)
        for number in switch.reached():
            tests_reaching[number].append(test)
    for its_tests in tests_reaching.values():
        its_tests.sort(key=seconds.get)
    return tests_reaching


def _first_to_miss(number, tests):
    """The first test that fails without the wait, if any does. It must fail twice, so that chance cannot do it."""
    switch.reset(removed=number)
    try:
        return next((test.nodeid for test in tests if _fails(test) and _fails(test)), None)
    finally:
        ranks.close_shared_ranks()  # What this removal left in them must not be blamed on the next.


def _fails(test):
    return any(report.failed for report in _run(test))


def _run(test):
    return runtestprotocol(test, log=False, nextitem=None)
