import json
import os
import re

import pytest
from commands import ROOT, TROUPE, refusal, run, train, weights_hash

DEFAULT = (ROOT / "cli/train/default_model.txtpb").read_text()


def test_the_default_network_is_a_file_that_any_editor_may_save(blobs, tmp_path):
    file = tmp_path / "model.txtpb"
    file.write_bytes(DEFAULT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert weights_hash("--data", blobs, "--model", file) == weights_hash("--data", blobs)


def test_the_model_in_the_docs_learns(blobs, tmp_path):
    file = tmp_path / "model.txtpb"
    file.write_text(re.search(r"```textproto\n(.*?)```", (ROOT / "docs/model-files.md").read_text(), re.S)[1])
    assert train("--data", blobs, "--model", file, "--epochs", 30, "--lr", 0.02)[-1]["test_accuracy"] > 0.95


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('relu { X: "z2"', 'rleu { X: "z2"', 14, "unknown operator 'rleu'; did you mean 'relu'?"),
        ('Out: "h1"', 'Ouy: "h1"', 12, "operator relu: unknown argument 'Ouy'; did you mean 'Out'?"),
        ('  b: "fc2.bias"', "", 13, "operator fc: argument 'b' is missing"),
        ('X: "z1"', 'X: ["z1", "z1"]', 12, "'X' takes one variable"),
        ('X: "h2"', 'X: "h3"', 15, "unknown variable 'h3'"),
        ("[128, 256]", "[128, 255]", 13, "'W' is float32[128, 255], but must be float32[128, 256]"),
        ("[128]", "[WIDTH]", 7, "'WIDTH' is not a number"),
        ("[128]", "[-1]", 7, "positive lengths"),
        ('Out: "h2"', 'Out: "h1"', 14, "may be written only once"),
        ('name: "fc2.bias"', 'name: "fc1.bias"', 7, "is taken"),
        ('scores: "logits"', 'scores: "h2"', 18, "'scores' must be float32[samples, CLASSES]"),
        ('\nloss: "loss"', "", 18, "'loss' is missing"),
    ],
)
def test_a_mistake_gets_its_file_line_and_cause(blobs, tmp_path, old, new, line, cause):
    file = tmp_path / "model.txtpb"
    file.write_text(DEFAULT.replace(old, new))
    message = refusal("train", "--data", blobs, "--model", file)
    assert message.startswith(f"troupe: {file}:{line}: ")
    assert cause in message


def test_the_operator_page_is_up_to_date():
    assert run(TROUPE, "ops", "--markdown").stdout == (ROOT / "docs/operators.md").read_text()


def test_ops_lists_and_explains():
    assert re.search(r"^add_two +Adds two arrays", run(TROUPE, "ops").stdout, re.M)
    assert re.search(r"beta1 .* Below 1\. Default 0\.9\.", run(TROUPE, "ops", "adam").stdout)
    assert "did you mean 'tanh'?" in refusal("ops", "tahn")


def test_devices_follow_the_affinity_mask():
    (cpu,) = json.loads(
        run("taskset", "-c", min(os.sched_getaffinity(0)), TROUPE, "devices", "--json").stdout
    )
    assert (cpu["name"], cpu["priority"]) == ("/job:troupe/replica:0/task:0/device:CPU:0", 60)
    assert cpu["memory_bytes"] > 0
    assert cpu["description"] == f"{cpu['instruction_set']}, 1 thread"
