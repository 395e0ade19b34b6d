"""Mixtures of multivariate Student-t distributions, and their fit to weighted points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from chirpsift.infer.sampling.weights import compute_ess
from chirpsift.types import Array

_FIT_DEGREES, _WIDE_DEGREES = 8, 4  # of freedom: during expectation-maximisation, and after `widen_tails`
_MIN_GLOBAL_FRACTION, _WIDE_GLOBAL_FRACTION = 0.05, 0.15  # of the component that is fitted to all the points
_ESS_PER_DIMENSION = 8  # that each component requires
_MAX_FIT_SIZE = 6000  # points
_EM_ITERATIONS = 15


@dataclass(frozen=True)
class StudentTMixture:
    """k components in d dimensions."""

    fractions: Array  # (k,), the mixing probabilities
    mean: Array  # (k, d)
    cholesky: Array  # (k, d, d), of the scale matrices
    degrees_of_freedom: int = 12  # slightly heavier tails than a Gaussian's

    @classmethod
    def build_standard(cls, dimensions: int) -> "StudentTMixture":
        return cls(np.ones(1), np.zeros((1, dimensions)), np.eye(dimensions)[None])

    @classmethod
    def from_mixtures(
        cls, mixtures: Sequence["StudentTMixture"], fractions: Sequence[float] | Array
    ) -> "StudentTMixture":
        """All the components of `mixtures`, with the default degrees of freedom."""
        combined = np.concatenate([part.fractions * scale for part, scale in zip(mixtures, fractions, strict=True)])
        mean = np.concatenate([part.mean for part in mixtures])
        return cls(combined / combined.sum(), mean, np.concatenate([part.cholesky for part in mixtures]))

    def widen_tails(self) -> "StudentTMixture":
        """A copy with fewer degrees of freedom and more mass in component 0, which `fit` makes the global one."""
        is_global = np.arange(len(self.fractions)) == 0
        fractions = self.fractions * (1 - _WIDE_GLOBAL_FRACTION) + _WIDE_GLOBAL_FRACTION * is_global
        return replace(self, fractions=fractions, degrees_of_freedom=_WIDE_DEGREES)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        nu, component = self.degrees_of_freedom, rng.choice(len(self.fractions), count, p=self.fractions)
        z = rng.standard_normal((count, self.mean.shape[1])) * np.sqrt(nu / rng.chisquare(nu, (count, 1)))
        return self.mean[component] + np.einsum("nij,nj->ni", self.cholesky[component], z)

    def log_prob(self, x: Array) -> Array:
        nu, d = self.degrees_of_freedom, self.mean.shape[1]
        distances, log_scale = self._compute_distances(x)
        log_normalisation = gammaln((nu + d) / 2) - gammaln(nu / 2) - d / 2 * np.log(nu * np.pi)
        log_terms = log_scale - (nu + d) / 2 * np.log1p(distances / nu)
        peak = log_terms.max(0).clip(min=-1e300)  # SciPy's logsumexp costs several times as much
        with np.errstate(divide="ignore"):
            return log_normalisation + peak + np.log(np.exp(log_terms - peak).sum(0))

    @cached_property
    def _whitening(self) -> Array:
        return np.ascontiguousarray(np.linalg.inv(self.cholesky).swapaxes(1, 2))

    def _compute_distances(self, x: Array) -> tuple[Array, Array]:
        """Squared Mahalanobis distances, (k, n), and each component's ln(fraction / det cholesky), (k, 1)."""
        distances = np.empty((len(self.fractions), len(x)))
        for row, mean, matrix in zip(distances, self.mean, self._whitening, strict=True):
            z = (x - mean) @ matrix
            np.einsum("ni,ni->n", z, z, out=row)
        return distances, (np.log(self.fractions) - np.log(np.diagonal(self.cholesky, 0, 1, 2)).sum(1))[:, None]

    @classmethod
    def fit(cls, x: Array, weight: Array, max_component_count: int, rng: np.random.Generator) -> "StudentTMixture":
        """Weighted expectation-maximisation, with as many components as the ESS supports.

        Outliers must not inflate a narrow component: the Student-t E-step downweights them, and component 0 is a
        fixed global fit to all the points.
        """
        d = x.shape[1]
        rows = np.argsort(weight)[-_MAX_FIT_SIZE:]
        x, weight = x[rows], weight[rows] / weight[rows].sum()
        count = int(np.clip(compute_ess(weight) / (_ESS_PER_DIMENSION * d), 1, max_component_count))
        global_fit = cls._from_responsibilities(x, weight[None])
        if compute_ess(weight) < 4 * d:
            return global_fit
        initial_means = x[rng.choice(len(x), count, replace=False, p=weight)]
        local_fit = cls(np.full(count, 1 / count), initial_means, np.repeat(global_fit.cholesky / 2, count, 0))
        global_fraction = _MIN_GLOBAL_FRACTION
        for _ in range(_EM_ITERATIONS):
            mixture = cls.from_mixtures([global_fit, local_fit], [global_fraction, 1 - global_fraction])
            distances, log_scale = mixture._compute_distances(x)
            latent_precision = (_FIT_DEGREES + d) / (_FIT_DEGREES + distances)
            log_responsibility = log_scale + (_FIT_DEGREES + d) / 2 * np.log(latent_precision)
            responsibility = np.exp(log_responsibility - log_responsibility.max(0))
            responsibility *= weight / responsibility.sum(0)
            local_fit = cls._from_responsibilities(x, responsibility[1:], latent_precision[1:])
            global_fraction = float(np.clip(responsibility[0].sum(), _MIN_GLOBAL_FRACTION, 0.9))
        return cls.from_mixtures([global_fit, local_fit], [global_fraction, 1 - global_fraction])

    def add_kernels(self, x: Array, weight: Array, excess_weight: Array) -> "StudentTMixture":
        """A copy with narrow components on the points of largest `excess_weight`, each a possible isolated mode."""
        d = x.shape[1]
        centres = np.argsort(-excess_weight)[: min(24, int((excess_weight > 0.002).sum()))]
        candidates = np.argsort(-weight)[:2000]
        if len(centres) == 0 or len(candidates) < 8 * d:
            return self
        whitening = np.linalg.inv(np.linalg.cholesky(np.cov(x[candidates].T).reshape(d, d) + 1e-14 * np.eye(d))).T
        cholesky = []
        for centre in centres:
            neighbours = candidates[np.argsort((((x[candidates] - x[centre]) @ whitening) ** 2).sum(1))[: 8 * d]]
            cholesky.append(0.7 * self._from_responsibilities(x[neighbours], np.ones((1, len(neighbours)))).cholesky[0])
        kernels = StudentTMixture(excess_weight[centres] / excess_weight[centres].sum(), x[centres], np.array(cholesky))
        kernel_fraction = min(excess_weight[centres].sum(), 0.6)
        return StudentTMixture.from_mixtures([self, kernels], [1 - kernel_fraction, kernel_fraction])

    @classmethod
    def _from_responsibilities(
        cls, x: Array, responsibility: Array, latent_precision: Array | float = 1.0
    ) -> "StudentTMixture":
        """The M-step, from weighted responsibilities of shape (k, n). It drops components whose ESS is under 2 d."""
        d = x.shape[1]
        sizes = np.array([compute_ess(row) for row in responsibility])
        is_retained = sizes >= min(2 * d, sizes.max())
        fractions, means, cholesky = responsibility[is_retained].sum(1), [], []
        for weight, ess in zip((responsibility * latent_precision)[is_retained], sizes[is_retained], strict=True):
            weight /= weight.sum()
            means.append(weight @ x)
            scaled = (x - means[-1]) * np.sqrt(weight)[:, None]
            # A small sample underestimates the smallest eigenvalues.
            covariance = scaled.T @ scaled * (1.15 + min(d / ess, 1))
            regularisation = np.diag(covariance) * (1e-6 + (ess < 2 * d)) + 1e-14
            cholesky.append(np.linalg.cholesky(covariance + np.diag(regularisation)))
        return cls(fractions / fractions.sum(), np.array(means), np.array(cholesky))
