"""Every two features of a regression work together, in every public call.

`AXES` lists the features, and `CELLS` is a covering array: any two values that can meet do so in
some cell. A cell's data are drawn from its own model, which SciPy writes a second time. A new
feature joins as one more value in `TERMS` or `PRIORS` (pair_cells.py), `SLOW_CHECKS`
(pair_checks.py) or the family cases.
"""

import random
from itertools import combinations, product

import pytest
from pair_cells import (
    CASE_OF,
    HORSESHOES,
    PRIORS,
    TERMS,
    UNSAMPLED,
    Cell,
    Study,
    refusal,
    warning_of,
)
from pair_checks import CHECKS, SLOW_CHECKS, check_comparison, check_evidence, check_report

import triptych as tp
from triptych.models.families import FAMILIES

AXES = {
    "family": [*CASE_OF],
    "term": [*TERMS],
    "prior": [*PRIORS],
    "weighted": [False, True],
    "censored": [False, True],
    "transformed": [False, True],
    "slow_check": [*SLOW_CHECKS],
}
POSSIBLE = [
    cell
    for cell in map(Cell._make, product(*AXES.values()))
    if not refusal(**cell._asdict()) and (cell.prior == "horseshoe") == (cell.slow_check is None)
    if cell[:2] not in UNSAMPLED or cell.prior == "horseshoe"
]


def pairs_of(cell):
    return frozenset(combinations(enumerate(cell), 2))


def covering(candidates, chosen):
    """Add, for one missing pair at a time, the cell with it that holds the most missing pairs."""
    holders, chosen = {}, list(chosen)
    for cell in random.Random(0).sample(candidates, len(candidates)):
        for pair in (pairs := pairs_of(cell)):
            holders.setdefault(pair, []).append((cell, pairs))
    missing = set(holders).difference(*map(pairs_of, chosen))
    for pair in sorted(holders, key=lambda pair: (len(holders[pair]), str(pair))):
        if pair in missing:
            cell, pairs = max(holders[pair], key=lambda holder: len(holder[1] & missing))
            chosen.append(cell)
            missing -= pairs
    return chosen


CELLS = covering(POSSIBLE, HORSESHOES)
CHEAP = [c for c in CELLS if not TERMS[c.term].varying or c.family == "gaussian"]
QUICK = [  # the last cell of each term, and of each slow check
    *{cell.term: cell for cell in CHEAP}.values(),
    *{cell.slow_check: cell for cell in CHEAP}.values(),
]
REPORTED = [*{c.term: c for c in CELLS if c.slow_check == "pictures"}.values(), HORSESHOES[1]]


def test_every_possible_pair_is_in_some_cell():
    assert set(CASE_OF) == set(FAMILIES)
    assert set().union(*map(pairs_of, CELLS)) == set().union(*map(pairs_of, POSSIBLE))


def test_impossible_pairs_are_refused_with_the_reason():
    for family, term, censored in product(CASE_OF, TERMS, [False, True]):
        study = Study(Cell(family, term, "default", False, censored, False, None))
        if reason := refusal(family, term, censored):
            with pytest.raises(tp.ModelError, match=reason):
                _ = study.model
        else:
            assert study.model.family == family


@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=[pytest.mark.slow] * (cell not in QUICK)) for cell in CELLS],
    ids=str,
)
def test_cell(cell, tmp_path, subtests):
    study, checks = Study(cell, tmp_path), CHECKS + SLOW_CHECKS[cell.slow_check]
    checks += [check_evidence, check_comparison] * (cell in HORSESHOES)
    checks += [check_report] * (cell in REPORTED)
    for check in checks:
        with subtests.test(check.__name__), warning_of():
            check(study)
