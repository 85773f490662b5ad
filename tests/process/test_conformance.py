"""The conformance suite fails a bad backend, in the tests that name its faults."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.commands

BAD_BACKEND = """
from transformers import AutoModelForCausalLM

class Bad:
    '''Computes in fp32 whatever the dtype, and lets packed documents attend to each other.'''

    def __init__(self, setup):
        self.model = AutoModelForCausalLM.from_pretrained(setup.hf_folder).float()

    def forward(self, batch, sink):
        for rows in batch.microbatches():
            sink.logits(self.model(rows.input_ids).logits, rows.tokens)
"""
SUITE = """
from matrix.conformance import BackendConformance

class TestBad(BackendConformance):
    backend, config_dir, inputs, checks = "bad", {folder!r}, ("packed",), ("logits", "grads")
"""


def test_each_fault_fails_its_own_test(write, tmp_path):
    write("bad.py", BAD_BACKEND)
    write("backend/bad.yaml", "_target_: bad.Bad")
    suite = write("test_bad.py", SUITE.format(folder=str(tmp_path)))
    done = subprocess.run([sys.executable, "-m", "pytest", "-rA", suite], capture_output=True, text=True)
    outcomes = {name: word for word, name in re.findall(r"^(PASSED|FAILED) \S+::(\w+)", done.stdout, re.M)}
    assert outcomes == {
        "test_nothing_crashes": "PASSED",
        "test_each_layout_and_dtype_matches": "FAILED",
        "test_padding_and_packing_match": "FAILED",
        "test_the_promised_checks_are_measured_in_every_cell": "FAILED",
        "test_it_really_computes_in_16_bits": "FAILED",
    }, done.stdout
