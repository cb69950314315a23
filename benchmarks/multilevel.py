"""Textbook multilevel models. The samplers were tuned on the first half only."""

from datasets import Case


def _case(family, source, outcome, predictors, **options):
    return Case(family, source, outcome, predictors, options)


TUNED = {
    "sleep, slopes": _case("gaussian", "lme4/sleepstudy", "Reaction", "Days + (1 + Days|Subject)"),
    "penicillin, crossed": _case(
        "gaussian", "lme4/Penicillin", "diameter", "(1|plate) + (1|sample)"
    ),
    "oats, split plot": _case("gaussian", "MASS/oats", "Y", "N + V + (1|B) + (1|B:V)"),
    "maths, nested slopes": _case(
        "gaussian", "mlmRev/egsingle", "math", "year + (1 + year|childid) + (1 + year|schoolid)"
    ),
    "Scottish schools, crossed": _case(
        "gaussian", "mlmRev/ScotsSec", "attain", "verbal + sex + (1|primary) + (1|second)"
    ),
    "herds, binomial": _case(
        "binomial", "lme4/cbpp", "incidence", "C(period) + (1|herd)", trials="size"
    ),
    "bacteria, binary": _case(
        "bernoulli", "MASS/bacteria", "(y == 'y') * 1", "trt + week + (1|ID)"
    ),
    "prenatal care, nested binary": _case(
        "bernoulli",
        "mlmRev/guPrenat",
        "(prenat == 'Modern') * 1",
        "indig + pcInd81 + ssDist + (1|mom) + (1|cluster)",
    ),
    "seizures, Poisson slopes": _case(
        "poisson", "MASS/epil", "y", "lbase + trt + lage + period + (1 + period|subject)"
    ),
    "fruits, negative binomial": _case(
        "negativebinomial",
        "lme4/Arabidopsis",
        "`total.fruits`",
        "nutrient + amd + status + (1|popu) + (1|gen)",
    ),
    "wine, ordinal": _case("ordinal", "ordinal/wine", "rating", "temp + contact + (1|judge)"),
    "pigs, Student-t slopes": _case(
        "student_t", "geepack/dietox", "Weight", "Time + Cu + (1 + Time|Pig)"
    ),
}

HELD_OUT = {
    "dyestuff, six groups": _case("gaussian", "lme4/Dyestuff", "Yield", "(1|Batch)"),
    "pastes, nested": _case("gaussian", "lme4/Pastes", "strength", "(1|batch) + (1|sample)"),
    "cakes, split plot": _case(
        "gaussian", "lme4/cake", "angle", "recipe + temp + (1|replicate) + (1|recipe:replicate)"
    ),
    "exams, slopes": _case(
        "gaussian", "mlmRev/Exam", "normexam", "standLRT + sex + schgend + (1 + standLRT|school)"
    ),
    "chemistry, nested": _case(
        "gaussian", "mlmRev/Chem97", "score", "gcsecnt + gender + (1|school) + (1|lea)"
    ),
    "melanoma, nested Poisson": _case(
        "poisson", "mlmRev/Mmmec", "deaths", "uvb + offset(log(expected)) + (1|region) + (1|nation)"
    ),
    "breathing, binary slopes": _case(
        "bernoulli",
        "HSAUR/respiratory",
        "(status == 'good') * 1",
        "treatment + age + month + (1 + month|subject)",
    ),
    "obesity, 4,856 children": _case(
        "bernoulli", "geepack/muscatine", "numobese", "gender + age + (1|id)"
    ),
    "attitudes, nested binomial": _case(
        "binomial",
        "mlmRev/Socatt",
        "numpos",
        "C(year) + religion + (1|respond) + (1|district)",
        trials="questions",
    ),
    "symptoms, ordinal": _case("ordinal", "geepack/koch", "y", "trt + day + (1|id)"),
    "machines, gamma": _case(
        "gamma", "nlme/Machines", "score", "Machine + (1|Worker) + (1|Worker:Machine)"
    ),
    "infections, Weibull": _case(
        "weibull", "survival/kidney", "time", "age + sex + (1|id)", event="status"
    ),
}
