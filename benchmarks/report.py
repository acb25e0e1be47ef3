"""Prints comparisons as Markdown tables."""

from textwrap import shorten

from tabulate import tabulate

from benchmarks.results import Comparison, Row
from benchmarks.systems import FLOOR

REASON_WIDTH = 300

Cells = dict[str, str]


def case_table(comparison: Comparison) -> str:
    """Every system side by side, fastest first, then those that could not run."""
    case = comparison.case
    title = f"{comparison.name}: {case.model}, {case.ranks} rank(s), {case.dtype}, {case.task}"
    rows = sorted(comparison.rows.values(), key=lambda row: row.seconds)
    table = _table([_case_cells(comparison, row) for row in rows])
    failures = "\n".join(
        f"{system} could not run: {shorten(failure.reason, REASON_WIDTH)}"
        for system, failure in comparison.failures.items()
    )
    return "\n\n".join(filter(None, [title, table, failures]))


def summary_table(comparisons: list[Comparison]) -> str:
    """Each of our systems in each case, beside the best offloading peers, worst ratio to the floor first."""
    entries = [
        (row.seconds / comparison.rows[FLOOR].seconds, _summary_cells(comparison, row))
        for comparison in comparisons
        if FLOOR in comparison.rows
        for row in comparison.with_role("ours")
    ]
    entries.sort(key=lambda entry: entry[0], reverse=True)
    return _table([cells for _, cells in entries])


def _case_cells(comparison: Comparison, row: Row) -> Cells:
    cells = {
        "system": row.system,
        "s/step": f"{row.seconds:.3f}",
        "range of rounds": f"{row.fastest_round:.3f}-{row.slowest_round:.3f}",
    }
    if floor := comparison.rows.get(FLOOR):
        cells["x floor"] = f"{row.seconds / floor.seconds:.2f}"
        cells["s above floor"] = f"{row.seconds - floor.seconds:.3f}"
    if row.peak_pss:
        cells["peak PSS, GB"] = f"{row.peak_pss / 1e9:.2f}"
        cells["PSS drift, MB"] = f"{row.pss_drift / 1e6:+.0f}"
    if row.peak_device_memory is not None:
        cells["peak device, GB"] = f"{row.peak_device_memory / 1e9:.2f}"
    return cells | {"losses": _loss_verdict(comparison, row)}


def _summary_cells(comparison: Comparison, row: Row) -> Cells:
    floor = comparison.rows[FLOOR].seconds
    cells = {
        "case": comparison.name,
        "system": row.system,
        "x floor": f"{row.seconds / floor:.2f}",
        "losses": _loss_verdict(comparison, row),
    }
    if peers := comparison.with_role("offloading peer"):
        fastest = min(peers, key=lambda peer: peer.seconds)
        cells["fastest offloading peer"] = fastest.system
        cells["speed-up"] = f"{fastest.seconds / row.seconds:.2f}"
        if fastest.seconds > floor:
            cells["x its time above floor"] = f"{(row.seconds - floor) / (fastest.seconds - floor):.2f}"
        if row.peak_pss:
            cells["x leanest one's PSS"] = f"{row.peak_pss / min(peer.peak_pss for peer in peers):.2f}"
    if peers := peers + comparison.with_role("sharding peer"):
        cells["x fastest sharding peer"] = f"{row.seconds / min(peer.seconds for peer in peers):.2f}"
    return cells


def _loss_verdict(comparison: Comparison, row: Row) -> str:
    if row.loss_gap is None:
        return "unchecked"
    return f"{'DIFFER' if comparison.loss_disagrees(row) else 'agree'} ({row.loss_gap:.0e})"


def _table(rows: list[Cells]) -> str:
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True) if rows else ""
