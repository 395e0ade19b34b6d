import json
import math

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import chirpsift


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda metadata, tensors: metadata.update(format_version=3), "newer format"),
        (lambda metadata, tensors: metadata.update(format_version=0), "format_version=0 is not supported"),
        (lambda metadata, tensors: metadata.update(format_version="1"), "format_version='1' is not supported"),
        (lambda metadata, tensors: metadata.pop("format_version"), "damaged"),
        (lambda metadata, tensors: metadata["conditioning"].update(band=[10, 1000]), "conditioning"),
        (lambda metadata, tensors: tensors.pop("flow.mean"), "damaged"),
        (lambda metadata, tensors: tensors["flow.mean"].fill_(math.nan), "damaged"),
    ],
)
def test_load_with_invalid_metadata_or_weights(damage, message, model, tmp_path):
    path = tmp_path / "model.safetensors"
    model.checkpoint.save(path)
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["chirpsift"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    damage(metadata, tensors)
    save_file(tensors, tmp_path / "changed.safetensors", {"chirpsift": json.dumps(metadata)})
    with pytest.raises(chirpsift.InputError, match=message):
        chirpsift.load(tmp_path / "changed.safetensors")


def test_load_with_pickle_or_truncated_file(model, tmp_path):
    torch.save(model.checkpoint.flow.state_dict(), tmp_path / "pickle")
    model.checkpoint.save(tmp_path / "truncated")
    (tmp_path / "truncated").write_bytes((tmp_path / "truncated").read_bytes()[:1_000_000])
    for name in ("pickle", "truncated"):
        with pytest.raises(chirpsift.InputError, match="damaged"):
            chirpsift.load(tmp_path / name)


def test_load_preserves_global_generator_state():
    expected = torch.get_rng_state()
    chirpsift.load()
    assert torch.get_rng_state().equal(expected)
