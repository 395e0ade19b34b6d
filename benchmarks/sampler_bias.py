"""The exact sampler on multimodal problems with known answers: evidence bias, error calibration and lost modes.

Each likelihood is a mixture of Gaussians under a standard normal prior.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from chirpsift.infer.diagnostics.exact import check_sampler_output
from chirpsift.infer.sampling.importance_sampler import run_importance_sampler
from chirpsift.infer.sampling.proposals import FactorisedProposal, LatentPrior
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.weighted_samples import NoAuxiliary


@dataclass
class Problem:
    """Isotropic modes with evidence 1. Centres are multiples of (1, ..., 1)."""

    dimensions: int
    modes: list[tuple[float, float, float]]  # each mode's posterior mass, centre and width
    components: list[tuple[float, float, float]]  # the initial proposal's fractions, centres and widths
    noise: float = 0.0  # the standard deviation of an unbiased log-normal factor on the likelihood
    evaluation_count: int = 0

    def compute_log_terms(self, x):
        mass, centre, width = np.array(self.modes).T
        distance = ((x[:, None] - centre[:, None]) ** 2).sum(-1)
        log_overlap = -self.dimensions / 2 * (np.log1p(width**-2) + centre**2 / (1 + width**2))
        return np.log(mass) - log_overlap - distance / (2 * width**2)

    def __call__(self, points, rng, log_ratio):
        self.evaluation_count += len(points.x)
        log_noise = rng.normal(-(self.noise**2) / 2, self.noise, len(points.x))
        return LikelihoodOutput(logsumexp(self.compute_log_terms(points.x), 1) + log_noise, NoAuxiliary())

    def build_proposal(self, prior):
        fractions, centre, width = np.array(self.components).T
        mean, cholesky = np.outer(centre, np.ones(self.dimensions)), width[:, None, None] * np.eye(self.dimensions)
        return FactorisedProposal.from_independent_blocks(
            prior, np.ones(1), [StudentTMixture(fractions, mean, cholesky)]
        )


PROBLEMS = {
    "unequal modes": Problem(4, [(0.8, 0.8, 0.2), (0.15, -0.8, 0.15), (0.05, 0.0, 0.1)], [(1, 0.0, 1.0)]),
    "under-covered mode": Problem(4, [(0.8, 0.5, 0.2), (0.2, -0.5, 0.1)], [(0.999, 0.5, 0.22), (0.001, -0.5, 0.12)]),
    "omitted mode": Problem(4, [(0.8, 0.5, 0.2), (0.2, -0.5, 0.1)], [(1, 0.5, 0.22)]),
    "omitted mode, 9-d": Problem(9, [(0.8, 0.3, 0.2), (0.2, -0.3, 0.15)], [(1, 0.3, 0.22)]),
    "heavy tails": Problem(6, [(0.7, 0.3, 0.1), (0.2, 0.3, 0.2), (0.1, 0.3, 0.5)], [(1, 0.3, 0.1)]),
    "noisy likelihood": Problem(4, [(0.7, 0.5, 0.2), (0.3, -0.5, 0.2)], [(0.95, 0.5, 0.22), (0.05, -0.5, 0.22)], 1.0),
    # The sampler is expected to fail here: a draw near the second mode is improbable.
    "isolated spike": Problem(9, [(0.8, 0.3, 0.2), (0.2, -0.5, 0.03)], [(1, 0.3, 0.22)]),
}


def run_sampler(problem, target_ess, rng):
    """The draws, the log evidence's stated error and the flags."""
    prior = LatentPrior.from_dimensions(problem.dimensions)
    target = Target(prior, problem)
    output = run_importance_sampler(target, problem.build_proposal(prior), target_ess, rng)
    return output.draws, output.log_evidence_error, check_sampler_output(output, target_ess)


def measure_problem(problem, target_ess, seeds):
    """A mode is lost if it gets under a quarter of its mass. Flagged runs count in every other figure."""
    rows, start_time = [], time.process_time()
    for seed in seeds:
        draws, error, flags = run_sampler(problem, target_ess, np.random.default_rng(seed))
        masses = draws.weight @ softmax(problem.compute_log_terms(draws.points.x), 1)
        is_lost = (masses < np.array(problem.modes)[:, 0] / 4).any()
        rows.append((draws.log_evidence, error, is_lost, bool(flags)))
    log_evidence, error, is_lost, is_flagged = map(np.array, zip(*rows, strict=True))
    z_scores = log_evidence / error
    return {
        "evidence": np.exp(log_evidence).mean(),
        "+/-": np.exp(log_evidence).std(ddof=1) / np.sqrt(len(rows)),
        "z mean": z_scores.mean(),
        "z std": z_scores.std(ddof=1),
        "95% coverage": np.mean(abs(z_scores) < 1.96),
        "lost unflagged": np.mean(is_lost & ~is_flagged),
        "flagged": is_flagged.mean(),
        "evaluations": round(problem.evaluation_count / len(rows)),
        "cpu s": (time.process_time() - start_time) / len(rows),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ess", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--problem", action="append", choices=PROBLEMS)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    table = {name: measure_problem(PROBLEMS[name], arguments.ess, seeds) for name in arguments.problem or PROBLEMS}
    print(pd.DataFrame.from_dict(table, orient="index").round(3).to_string())
