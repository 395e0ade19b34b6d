"""Resolving a prior from its name, its path, or its stored copy."""

from collections.abc import Mapping
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path

from chirpsift.errors import InputError
from chirpsift.simulator.io.tables import read_text
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.priors.source import SourcePrior, load_named_priors

ResolvedPrior = SourcePrior | PriorText
PriorsByName = Mapping[str, SourcePrior]


def collect_named_priors(model_priors: PriorsByName | None = None) -> dict[str, SourcePrior]:
    """The shipped priors and a model's training priors. The model's take precedence."""
    return {**load_named_priors(), **(model_priors or {})}


def find_named_prior(name: str, model_priors: PriorsByName | None = None) -> SourcePrior | None:
    """Look up `name` as given, then in lower case."""
    priors = collect_named_priors(model_priors)
    return priors.get(name) or priors.get(name.lower())


def resolve_named_prior(name: str, model_priors: PriorsByName | None = None) -> SourcePrior:
    """For commands that do not accept a prior file."""
    if prior := find_named_prior(name, model_priors):
        return prior
    raise InputError(f"Unknown prior {name!r}. The named priors are {', '.join(collect_named_priors(model_priors))}.")


def read_prior_file(path: str | PathLike[str], trusted: bool = True) -> PriorText:
    """bilby evaluates trusted text, so `trusted` must be false unless the user supplied `path` directly."""
    return PriorText(read_text(Path(expanduser(path))), fspath(path), trusted)


def resolve_prior(
    prior: str | PathLike[str] | ResolvedPrior, model_priors: PriorsByName | None = None
) -> ResolvedPrior:
    """Resolve a user's `prior` option. A name takes precedence over a file of the same name."""
    if isinstance(prior, SourcePrior | PriorText):
        return prior
    if named_prior := find_named_prior(fspath(prior), model_priors):
        return named_prior
    if Path(expanduser(prior)).is_file():
        return read_prior_file(prior)
    names = ", ".join(collect_named_priors(model_priors))
    raise InputError(f"The prior {fspath(prior)!r} is neither a file nor one of {names}.")


def restore_prior(
    source_prior: SourcePrior | None,
    prior_text: str | None,
    owner: str,
    original_path: str | PathLike[str] | None = None,
) -> ResolvedPrior:
    """The prior that `owner`, "result" or "campaign", stored as either `source_prior` or `prior_text`.

    Stored text is untrusted. `original_path` names the user's own file, which is read instead.
    """
    if source_prior:
        return source_prior
    if original_path:
        return read_prior_file(original_path)
    return PriorText(prior_text or "", f"The {owner}'s copy of its prior", trusted=False)
