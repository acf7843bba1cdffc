"""`simulate_study`: what a design will gain and what it can detect, before anyone is enrolled."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import (
    InputError,
    finite_number,
    positive_number,
    probability,
    whole_number,
)
from posterity._core.memory import require_memory
from posterity._core.randomness import stream
from posterity._core.types import TableLike
from posterity._core.work import tracked_job
from posterity.experiments.compare import ClientLike, executor_for
from posterity.io.files import PathLike
from posterity.mdp.labels import as_list
from posterity.study.creation import StudySettings
from posterity.study.design import Design
from posterity.study.people import Invented, Resampled, Response
from posterity.study.pilot import pilot_posterior
from posterity.study.power import StudySimulation
from posterity.study.study import Study
from posterity.study.trial import Calendar, ContextTrial, StateTrial, Trial

SMALL_EFFECT = 0.1  # standard deviations of the reward
MAX_RUNS = 100_000
_AVAILABILITY, _MISSING = 0.8, 0.1


def simulate_study(
    design: PathLike | Study,
    *,
    subjects: int | Sequence[int] = (40, 80),
    effect: float | Mapping[str, float] | None = None,
    runs: int = 200,
    floors: float | Sequence[float] | None = None,
    decisions: int | None = None,
    heterogeneity: float | None = None,
    burden: float = 0.0,
    pilot: TableLike | None = None,
    pilot_columns: Mapping[str, Any] | None = None,
    sd: float | None = None,
    rate: float | None = None,
    availability: float | None = None,
    missing: float | None = None,
    per_day: int = 2,
    per_week: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    client: ClientLike | None = None,
    progress: bool | None = None,
) -> StudySimulation:
    """Run a study's design on simulated people, beside uniform randomisation.

    Each run is made with the effect, for reward, power and coverage, and again with no effect at
    all, for false alarms. The analysis is that of `Study.effects`, at the 5% level.

    Args:
        design: a study's TOML file, or a study. If it has states and no context, people's states
            come from outside as a context does, and actions change only their rewards.
        subjects: how many, or several sizes to try.
        effect: of each treatment on the next reward, in the reward's units; by default a tenth of
            its standard deviation. Or give it by term, as `{"nudge": 0.1, "nudge*steps": 0.05}`
            or, with finite states, `{"nudge*state=high": 0.1}`.
        runs: of each size and floor.
        floors: to try in place of the design's own.
        decisions: for each subject, in place of the design's own number or its horizon.
        heterogeneity: the standard deviation of the effect between subjects, which costs power. By
            default it is as large as the largest effect or, if that is more, as in the pilot.
        burden: what one treatment takes from all of a subject's later rewards together.
        pilot, pilot_columns: a log whose subjects to resample, and `fit`'s options for reading it.
            By default the TOML file's own pilot, if it has one. Without one, people are invented.
        sd: of an invented person's reward; by default 1 or, with states, a quarter of the width of
            the design's `reward_range`, whose middle is then the mean.
        rate: in place of `sd`, the probability of a binary reward without treatment.
        availability, missing: the shares of an invented person's decisions that have a choice, by
            default 0.8, and whose reward is never recorded, by default 0.1.
        per_day: decisions for each subject. A design with manual updates is updated each night.
        per_week: subjects recruited. By default they all start together.
        seed: the result depends on it, and not on `jobs` or `client`.
        jobs: processes; by default, one for each core.
        client: a Dask client or a scheduler's address, to run on its cluster.
        progress: whether to show a bar; by default, at a terminal or in a notebook.

    Returns:
        A `StudySimulation`: print it, or ask for its `summary`, `subjects_needed` and `plot`.

    Example:
        >>> import posterity as po
        >>> study = po.Study.create(None, context={"steps": "number"}, actions=2, decisions=20)
        >>> found = po.simulate_study(study, subjects=20, effect=1.0, runs=4, jobs=1)
        >>> found.summary()["power"].tolist()
        [1.0, 1.0]

    References:
        Liao, Klasnja, Tewari and Murphy (2016) give sample sizes for probabilities that are fixed
        in advance. Those of an adaptive design have no formula, and so are simulated.
    """
    if isinstance(design, str | os.PathLike):
        settings = StudySettings.read(design)
        if pilot is None:
            pilot, pilot_columns = settings.pilot, settings.pilot_columns
        design = Study.create(None, **settings.arguments())
    if not isinstance(design, Study):
        raise InputError(f"The design is a TOML file or a Study, not {design!r:.60}.")
    designs = _designs(design, floors, decisions)
    sizes = sorted({whole_number("subjects", size, least=3) for size in as_list(subjects)})
    if not sizes:
        raise InputError("Give at least one number of subjects.")
    runs = whole_number("runs", runs, least=2, most=MAX_RUNS)
    traits = {"sd": sd, "rate": rate, "availability": availability, "missing": missing}
    population = _population(designs[0], pilot, pilot_columns, traits)
    response = _response(population, effect, heterogeneity, burden)
    calendar = Calendar(
        whole_number("per_day", per_day, most=1440),
        None if per_week is None else whole_number("per_week", per_week),
    )
    scenario = Scenario(
        designs, sizes, population, response, calendar, whole_number("seed", seed, 0)
    )
    steps = sizes[-1] * designs[0].document["decisions"]
    parts = {"one trial": 40 * steps * len(population.terms.names)}
    require_memory("This", parts, "Use fewer subjects or decisions.")

    count = runs * len(sizes)
    with executor_for(jobs, client) as executor, tracked_job("Simulating", count, progress) as job:
        found = executor.map(scenario.run, count, job)
    gains, findings = (np.array(part) for part in zip(*found, strict=True))
    return StudySimulation(
        settings=scenario.describe() | {"runs": runs, "design": design.design},
        sizes=sizes,
        floors=[float(each.limits[0].min()) for each in designs],
        effects=response.coefficients[:, 0],
        gains=gains.reshape(runs, len(sizes), *gains.shape[1:]),
        findings=findings.reshape(runs, len(sizes), *findings.shape[1:]),
    )


@dataclass(frozen=True, eq=False)
class Scenario:
    """All that a worker needs, with a design for each floor."""

    designs: list[Design]
    sizes: list[int]
    population: Invented | Resampled
    response: Response
    calendar: Calendar
    seed: int

    def trial(self, design: Design, response: Response, subjects: int, run: int) -> Trial:
        """Whatever the design and the response, a run has the same people and random numbers."""
        rng, shape = stream(self.seed, subjects, run), (subjects, design.document["decisions"])
        people, is_binary = self.population.draw(shape, rng), self.population.rate is not None
        effects, uniforms = response.draw(people, rng), rng.random((3, *shape))
        kind = ContextTrial if design.has_context else StateTrial
        return kind(design, self.calendar, people, effects, response.burden, is_binary, uniforms)

    def run(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Gains `[design]`, and `[design, with the effect or none, finding, action]`.

        The last design is uniform randomisation.
        """
        run, size = divmod(index, len(self.sizes))
        gains, findings = [], []
        seed = {"seed": str(stream(self.seed, run).integers(2**63))}  # of the posterior's draws
        designs = [replace(each, document=each.document | seed) for each in self.designs]
        with one_blas_thread:
            for response in (self.response, self.response.null())[: 2 - self.response.is_null]:
                trial = self.trial(self.designs[0], response, self.sizes[size], run)
                for design in [*designs, None]:
                    trial.design = design or trial.design
                    gains.append(trial.run(adapts=design is not None))
                    findings.append(trial.findings())
        count = len(self.designs) + 1
        return np.array(gains[:count]), np.stack([findings[:count], findings[-count:]], axis=1)

    def describe(self) -> dict[str, Any]:
        """What was assumed, as plain data."""
        population, response = self.population, self.response
        by_term = zip(Response.names(population.terms), response.coefficients.flat, strict=True)
        return {
            "subjects": self.sizes,
            "floors": [design.document["floor"] for design in self.designs],
            "decisions": self.designs[0].document["decisions"],
            "effect": {name: float(number) for name, number in by_term if number},
            "heterogeneity": response.heterogeneity,
            "burden": response.burden,
            **population.describe(),
            **self.calendar._asdict(),
            "seed": self.seed,
        }


def _designs(study: Study, floors: Any, decisions: int | None) -> list[Design]:
    own, document = study._design, study.design
    if decisions is None and not (decisions := document.get("decisions") or own.horizon):
        raise InputError("Give decisions (--decisions): how many each subject has.")
    document["decisions"] = whole_number("decisions", decisions)
    if len(document["actions"]) < 2:
        raise InputError("A design with one action has no effect to detect.")
    if "possible" in own.arrays:
        raise InputError(
            "The design's prior rules out some moves between states, which simulated people would "
            "make. Leave the prior out, or write the dynamics as a model and use compare."
        )
    count, designs = len(document["actions"]), []
    for floor in dict.fromkeys(probability("A floor", floor) for floor in as_list(floors)):
        if not 0 < floor <= (most := min(1 / count, *document["ceiling"])):
            raise InputError(f"A floor must be above 0 and at most {most:g}, not {floor:g}.")
        designs.append(Design(document | {"floor": [floor] * count}, own.arrays))
    return designs or [Design(document, own.arrays)]


def _population(
    design: Design, pilot: TableLike | None, columns: Any, traits: dict[str, Any]
) -> Invented | Resampled:
    given = {name: value for name, value in traits.items() if value is not None}
    if pilot is not None:
        if given:
            raise InputError(
                f"{min(given)} is for invented people. With a pilot it comes from the pilot's "
                "log, so leave it out."
            )
        return Resampled(pilot_posterior(design, pilot, columns)[0])
    low, high = (not design.has_context and design.document["reward_range"]) or (-2.0, 2.0)
    invented = Invented(
        design,
        (low + high) / 2,
        positive_number("sd", given.get("sd", (high - low) / 4)),
        None,
        probability("availability", given.get("availability", _AVAILABILITY)),
        probability("missing", given.get("missing", _MISSING)),
    )
    if not invented.availability * (1 - invented.missing):
        raise InputError(
            "With availability=0 or missing=1, there is nothing to learn from. Change it."
        )
    if "rate" not in given:
        return invented
    if "sd" in given:
        raise InputError("Give sd for a continuous reward or rate for a binary one, not both.")
    if not 0 < (rate := probability("rate", given["rate"])) < 1:
        raise InputError(f"rate must be between 0 and 1, not {rate:g}.")
    return replace(invented, sd=float(np.sqrt(rate * (1 - rate))), rate=rate)


def _response(
    population: Invented | Resampled, effect: Any, heterogeneity: float | None, burden: float
) -> Response:
    effect = SMALL_EFFECT * population.sd if effect is None else effect
    coefficients = Response.coefficients_of(population.terms, effect)
    if heterogeneity is None:  # taking it for 0 would overstate power
        heterogeneity = float(np.abs(coefficients[:, 0]).max())
        if heterogeneity and isinstance(population, Resampled):
            heterogeneity = max(heterogeneity, population.heterogeneity)
    if finite_number("heterogeneity", heterogeneity) < 0:
        raise InputError(f"heterogeneity is a standard deviation, and cannot be {heterogeneity}.")
    if (rate := population.rate) is not None and (abs(rate + coefficients[:, 0] - 0.5) > 0.5).any():
        raise InputError(
            f"The effect would take a rate of {rate:.2g} outside 0 to 1. Give a smaller effect."
        )
    return Response(coefficients, float(heterogeneity), finite_number("burden", burden))
