"""Every config of the catalogue against transformers, on the tensors that transformers saves."""

import pytest

from catalogue import CATALOGUE
from checkpoints import write_in_bf16
from reference import assert_close_in_16_bits, assert_matches_in_fp32, load_reference, run_tiny


@pytest.mark.parametrize("name", CATALOGUE)
def test_it_matches_transformers(tmp_path, device, name):
    write_in_bf16(tmp_path, CATALOGUE[name])
    if device == "cpu":
        assert_matches_in_fp32(run_tiny(tmp_path), load_reference(tmp_path))
    else:
        assert_close_in_16_bits(run_tiny(tmp_path, device, "bfloat16"), tmp_path)
