import pandas as pd
import pytest

from chirpsift import InputError
from chirpsift.validate.crosscheck.sampler_process import check_checkpoints


def test_check_checkpoints_with_truncated_pickle(tmp_path):
    path = tmp_path / "dynesty_resume.pickle"
    pd.DataFrame({"x": range(100)}).to_pickle(path)
    check_checkpoints(tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"dynesty_resume\.pickle is damaged"):
        check_checkpoints(tmp_path)
