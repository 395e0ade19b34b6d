import pytest

from chirpsift import InputError
from chirpsift.infer.prior_resolution import resolve_named_prior, resolve_prior, restore_prior
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior

PRIOR_TEXT = "a_1 = 0.1\n"


def test_resolve_prior_with_name():
    model_prior = SourcePrior(distance=(10, 100))
    assert resolve_prior("GW150914") == get_named_prior("gw150914")
    assert resolve_prior("bbh", {"bbh": model_prior}) == resolve_prior("Heavy", {"Heavy": model_prior}) == model_prior
    with pytest.raises(InputError, match="'missing' is neither a file nor one of bbh"):
        resolve_prior("missing")


def test_resolve_prior_with_path(tmp_path):
    path = tmp_path / "user.prior"
    path.write_text(PRIOR_TEXT)
    assert resolve_prior(path) == (PRIOR_TEXT, str(path), True)
    with pytest.raises(InputError, match="Unknown prior"):
        resolve_named_prior(str(path))


def test_restore_prior_trusts_only_original_file(tmp_path):
    path = tmp_path / "user.prior"
    path.write_text(PRIOR_TEXT)
    assert not restore_prior(None, PRIOR_TEXT, "result").trusted
    assert restore_prior(None, "", "result", path) == (PRIOR_TEXT, str(path), True)
