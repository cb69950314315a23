"""Formulas as other programs have them, and how each is written here."""

from itertools import pairwise

from triptych.errors import ModelError
from triptych.models.formula.tokens import closing, outside_brackets, spelt

_ADDITIONS = {
    "se": "put 1 / {0}**2 in a column and write {formula!r} with precision= that column and "
    "priors={{'sigma': 1}}. A meta-analysis adds (1 | study)",
    "trials": "write {formula!r} with family='binomial' and trials={0!r}",
    "weights": "write {formula!r} with weights={0!r} for repeated rows, sampling_weights={0!r} for "
    "a survey, or precision={0!r} for rows that are more or less exact",
    "cens": "write {formula!r} with a family such as 'weibull', and event= a column that is 1 "
    "where the event was seen and 0 where it is censored",
    "rate": "write '{formula} + offset(log({0}))'",
}


def _arguments(tokens: list[str]) -> list[str]:
    """Of the call that `tokens` begin with, without their keywords."""
    inside = tokens[2 : closing(tokens, 1)]
    commas = [-1, *outside_brackets(inside, ","), len(inside)]
    parts = [inside[a + 1 : b] for a, b in pairwise(commas)]
    return [spelt(part[2:] if part[1:2] == ["="] else part).strip("`") for part in parts]


def _of_outcome(left: list[str], right: str) -> str | None:
    for bar in outside_brackets(left, "|"):
        call, formula = left[bar + 1 :], f"{spelt(left[:bar])} ~ {right}"
        if call[1:2] == ["("] and (advice := _ADDITIONS.get(call[0].removeprefix("resp_"))):
            return advice.format(*_arguments(call), formula=formula)
    if left[1:2] != ["("] or left[0] not in ("Surv", "cbind", "mvbind", "p", "prop", "proportion"):
        return None
    first, *others = _arguments(left)
    formula = f"{first} ~ {right}"
    if left[0] == "Surv" and len(others) > 1:
        return "only right-censored times are modelled: 'time ~ ...' with event="
    if left[0] == "Surv":
        event = (
            f" and event={others[0]!r}, a column that is 1 for an event and 0 if censored"
            if others
            else ""
        )
        return f"write {formula!r} with family='weibull'{event}"
    if left[0] == "mvbind" or len(others) != 1:
        return "fit each outcome on its own"
    total = others[0].removesuffix(f" - {first}") if left[0] == "cbind" else others[0]
    trials = f"trials={total!r}"
    if left[0] == "cbind" and total == others[0]:
        trials = f"trials= a column that holds {first} + {total}"
    elif not total.isidentifier():
        trials = f"trials= a column that holds {total}"
    return f"write {formula!r} with family='binomial' and {trials}"


def refuse_habits(left: list[str], right: list[str]) -> None:
    """Of the tokens on either side of the tilde."""
    if advice := _of_outcome(left, spelt(right)):
        raise ModelError(f"{spelt(left)!r} is another program's spelling. Here, {advice}.")
    for bar in outside_brackets(right, "|", "||"):
        start, rest = f"{spelt(left)} ~ {spelt(right[:bar])}", spelt(right[bar + 1 :])
        raise ModelError(
            f"A bar outside brackets means different things in different programs. Write "
            f"'{start} + (1 | {rest})' for group effects, '{start} + C({rest})' for fixed effects, "
            f"or '{start}; psi ~ {rest}' for the zeros of a zero-inflated family. A precision or a "
            "spread takes a formula in the same way. Instruments are not supported."
        )
