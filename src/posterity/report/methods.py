"""A paragraph of methods for a fit, and the references that it cites."""

from collections.abc import Iterator
from importlib.metadata import version

from posterity.report import wording
from posterity.report.diagnostics import doubts
from posterity.report.wording import Document

# By the words with which the paragraph cites each.
_REFERENCES = {
    "Austin and Stuart 2015": (
        "Austin PC, Stuart EA (2015). Moving towards best practice when using inverse probability "
        "of treatment weighting (IPTW) using the propensity score to estimate causal treatment "
        "effects in observational studies. Statistics in Medicine 34, 3661–3679."
    ),
    "Chernozhukov et al. 2018": (
        "Chernozhukov V, Chetverikov D, Demirer M, Duflo E, Hansen C, Newey W, Robins J (2018). "
        "Double/debiased machine learning for treatment and structural parameters. The "
        "Econometrics Journal 21, C1–C68."
    ),
    "Chernozhukov et al. 2022": (
        "Chernozhukov V, Cinelli C, Newey W, Sharma A, Syrgkanis V (2022). Long story short: "
        "omitted variable bias in causal machine learning. NBER Working Paper 30302."
    ),
    "Cinelli and Hazlett 2020": (
        "Cinelli C, Hazlett C (2020). Making sense of sensitivity: extending omitted variable "
        "bias. Journal of the Royal Statistical Society B 82, 39–67."
    ),
    "Horowitz and Manski 2000": (
        "Horowitz JL, Manski CF (2000). Nonparametric analysis of randomized experiments with "
        "missing covariate and outcome data. Journal of the American Statistical Association 95, "
        "77–84."
    ),
    "Kallus and Uehara 2022": (
        "Kallus N, Uehara M (2022). Efficiently breaking the curse of horizon in off-policy "
        "evaluation with double reinforcement learning. Operations Research 70, 3282–3302."
    ),
    "Kish 1965": "Kish L (1965). Survey Sampling. Wiley.",
    "Nie and Wager 2021": (
        "Nie X, Wager S (2021). Quasi-oracle estimation of heterogeneous treatment effects. "
        "Biometrika 108, 299–319."
    ),
    "Puterman 1994": (
        "Puterman ML (1994). Markov Decision Processes: Discrete Stochastic Dynamic Programming. "
        "Wiley."
    ),
    "Royston and Parmar 2013": (
        "Royston P, Parmar MKB (2013). Restricted mean survival time: an alternative to the hazard "
        "ratio for the design and analysis of randomized trials with a time-to-event outcome. BMC "
        "Medical Research Methodology 13, 152."
    ),
    "Shah and Peters 2020": (
        "Shah RD, Peters J (2020). The hardness of conditional independence testing and the "
        "generalised covariance measure. The Annals of Statistics 48, 1514–1538."
    ),
}

_SCORED = (
    "Policies were valued by doubly robust scores (Kallus and Uehara 2022), cross-fitted over "
    "{folds} folds (Chernozhukov et al. 2018), with standard errors from {units:,} independent "
    "{unit}. The learned policy was scored only on folds that it had not seen, and its interval "
    "allows for the variance that learning adds."
)
_CREDIBLE = (
    "Intervals are credible intervals from {draws:,} posterior draws. A verdict had also to be "
    "confirmed by scores on held-out rows."
)
_BY_ESTIMATOR = {
    "tabular": (
        "The log was taken as a Markov decision process with finite states (Puterman 1994). A "
        "policy was learned by policy iteration, with a penalty on actions that were seldom tried. "
        + _SCORED
    ),
    "covariates": (
        "A policy was learned from the covariates by regressing residual outcomes on residual "
        "actions (Nie and Wager 2021), with shrinkage towards one action for all. " + _SCORED
    ),
    "finite model": (
        "The log was taken as a Markov decision process with finite states (Puterman 1994), under "
        "the prior {model}. The policy is optimal for the posterior's mean model. " + _CREDIBLE
    ),
    "continuous model": (
        "A Bayesian {model} model was fitted to the log. The policy was planned in the posterior's "
        "mean model, and it and current practice were simulated in each draw. " + _CREDIBLE
    ),
}


def methods(document: Document) -> tuple[str, list[str]]:
    """The paragraph, and its references in alphabetical order."""
    method, diagnostics = document["method"], document["diagnostics"]
    estimator = _BY_ESTIMATOR.get(method.get("estimator"), "The analyst's own estimator was used.")
    is_logged = diagnostics["overlap"]["probabilities"] == "logged"
    sentences = [
        f"We analysed {document['transitions']:,} decisions with posterity {version('posterity')}, "
        f"seeking the policy that {'minimises' if document['costs'] else 'maximises'} "
        f"{wording.measure(document)}.",
        estimator.format_map(method),
        f"The probabilities of the actions were {'as logged' if is_logged else 'estimated'}.",
        *_particulars(document),
        f"The learned policy counts as better than {wording.policy_name(document['baseline'])} "
        "only if the whole 95% interval of its gain is above 0, and no check of balance or of the "
        "Markov assumption fails. Intervals are not adjusted for the number of comparisons.",
        "Weights were checked by effective sample sizes (Kish 1965) and standardised differences "
        "(Austin and Stuart 2015).",
    ]
    if not diagnostics["markov"]["withheld"]:
        sentences.append(
            "The Markov assumption was tested by the generalised covariance measure (Shah and "
            "Peters 2020)."
        )
    if doubts(diagnostics):
        sentences.append(
            "Since a check failed, intervals were widened by a bound on omitted-variable bias, at "
            "the strength that it found (Chernozhukov et al. 2022)."
        )
    if not diagnostics["sensitivity"]["withheld"]:
        sentences.append(
            "Sensitivity to a hidden confounder is given as a robustness value (Cinelli and "
            "Hazlett 2020)."
        )
    paragraph = " ".join(sentences)
    return paragraph, [entry for cited, entry in _REFERENCES.items() if cited in paragraph]


def _particulars(document: Document) -> Iterator[str]:
    method = document["method"]
    if adjusted := document["columns"]["adjust"]:
        yield f"Estimates were adjusted for {', '.join(adjusted)}, which the policy does not use."
    for role, learner in method.get("learners", {}).items():
        if learner:
            yield f"The {role} model was {learner}."
    if method.get("survival"):
        yield (
            "The outcome was the restricted mean survival time (Royston and Parmar 2013), with "
            "weights for censoring from Kaplan–Meier curves within strata of its estimated risk."
        )
    elif method.get("weighted_for_losses"):
        yield "Rows were weighted by the inverse probability that their outcomes were recorded."
    if resamples := method.get("resamples"):
        yield (
            "Intervals were widened to hold those from the log's own transitions, in "
            f"{resamples} Bayesian bootstrap samples of its subjects, clusters or blocks of rows."
        )
    if document["excess_loss"]:
        yield (
            "Where an action lost more outcomes than another, intervals were widened to "
            "worst-case bounds on the excess (Horowitz and Manski 2000)."
        )
    if "policy" in document["withheld"]:
        yield "The policy was withheld, since it could take actions in an order that the log lacks."
    if document.get("rule"):
        yield "The simple rule is a small tree fitted to that policy, and valued in the same way."
