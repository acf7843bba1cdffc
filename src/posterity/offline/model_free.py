"""The default analysis, which assumes nothing of how states move but that they are Markov."""

from functools import cached_property

import numpy as np

from posterity.offline import intervals
from posterity.offline.evaluation import Valuation, valuation
from posterity.offline.evidence import FOLDS, Evidence
from posterity.offline.findings import Appraisal, Finding, Findings
from posterity.offline.optimum import Drawing, bounded_optimum
from posterity.offline.shares import cross_fitted, practice_shares, stated_shares


class ModelFree:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    def findings(self, drawing: Drawing) -> Findings:
        evidence = self.evidence
        policy, keeps_practice, shares = cross_fitted(evidence)
        learned = valuation(evidence, shares)
        appraisal = self._compared(learned)
        method = {
            "intervals": "confidence",
            "folds": FOLDS,
            "units": evidence.units,
            "unit": "subjects" if evidence.by_subject else "blocks of consecutive rows",
            "logged_probabilities": evidence.log.probability is not None,
        }
        optimum = bounded_optimum(evidence, policy, appraisal.value, drawing)
        doubt = self._doubt(learned)
        return Findings(
            policy, keeps_practice, self.current, appraisal, optimum, doubt, self, method
        )

    @cached_property
    def current(self) -> Finding:
        reason = intervals.reason_to_withhold(self.evidence, self._practice)
        return reason or intervals.value_interval(self.evidence, self._practice, allowance=1.0)

    def compare(self, policy: np.ndarray) -> Appraisal:
        return self._compared(valuation(self.evidence, stated_shares(self.evidence, policy)))

    @cached_property
    def _practice(self) -> Valuation:
        return valuation(self.evidence, practice_shares(self.evidence))

    def _compared(self, new: Valuation) -> Appraisal:
        if reason := intervals.reason_to_withhold(self.evidence, new):
            return Appraisal(reason, reason)
        value = intervals.value_interval(self.evidence, new, intervals.ALLOWANCE)
        if isinstance(self.current, str):
            return Appraisal(value, self.current)
        return Appraisal(value, intervals.gain_interval(self.evidence, new, self._practice))

    def _doubt(self, learned: Valuation) -> np.ndarray:
        """Each state's share of the gain's variance, with what is unknown counted as error."""
        evidence, practice = self.evidence, self._practice
        variance = evidence.by_state((learned.influence - practice.influence) ** 2)
        if not variance.any():  # the two policies are one, so look at what that one rests on
            variance = evidence.by_state(learned.influence**2)
        variance += ((learned.unknown + practice.unknown) * np.ptp(evidence.value_range()) / 4) ** 2
        return variance / (variance.sum() or 1)
