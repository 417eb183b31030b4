"""The parameter client, devices and operators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ranks import on_ranks

import troupe


def pushes(node, folder):
    troupe.serve_parameters(node, wait=False)
    client = troupe.ParameterClient(node)
    if initialises := client.begin_init():
        client.init("w", np.ones((3, 2000), "f4"), troupe.Optimizer(rate=0.5, group="main"))
        client.init("count", np.zeros(2, "i8"))
        client.init_table(troupe.Table("t", 2, bound=0, optimizer=troupe.Optimizer(rate=1)))
        client.finish_init(clip_norm=float("inf"), checkpoints=troupe.Checkpoints(folder))
    rows = troupe.Rows([2**63 + 1, node.rank], np.ones((2, 2), "f4"))
    slope = np.full((2000, 3), node.rank * 2 + 1, "f4").T
    outcome, (w, count) = client.push_pull({"w": slope, "count": np.array([1, 2]), "t": rows}, ["w", "count"])
    assert (w.version, w.values.shape, w.values.max(), list(count.values)) == (1, (3, 2000), 0, [2, 4])
    assert (outcome.weight, outcome.norm, outcome.skipped) == (2, pytest.approx((6000 * 4 + 3) ** 0.5), False)
    pulled = client.pull_rows("t", np.array([0, 5, 2**63 + 1], "u8"))
    assert_array_equal(pulled.values[:, 0], [-0.5, 0, -1])

    client.push({"w": slope}, settings={"main": {"rate": 2}})
    client.push({"w": slope}, id=client.last_push)
    assert_array_equal(client.pull(["w"])[0].values, -4)
    assert w.values.max() == 0
    with pytest.raises(troupe.Error, match="unknown parameter 'v'"):
        client.push({"v": slope})
    with pytest.raises(troupe.Error, match="keys must be integers"):
        client.pull_rows("t", np.ones(2))
    if initialises:
        assert (client.save(b"\0\xff") / "manifest.json").exists()
    node.barrier()


def test_pushes_pulls_and_a_checkpoint(tmp_path, node):
    on_ranks(2, pushes, tmp_path)
    troupe.serve_parameters(node, wait=False)
    with troupe.ParameterClient(node) as client:
        assert client.begin_init()
        client.init("w", np.ones((3, 2000), "f4"), troupe.Optimizer(rate=0.5, group="main"))
        client.init("count", np.zeros(2, "i8"))
        client.init_table(troupe.Table("t", 2, bound=0, optimizer=troupe.Optimizer(rate=1)))
        client.finish_init(clip_norm=float("inf"), checkpoints=troupe.Checkpoints(tmp_path))
        assert client.origin().state == b"\0\xff"
        assert_array_equal(client.pull("w")[0].values, -4)


def test_operators_are_described_by_keyword():
    plain = troupe.Operator("add_two", X="a", Y="b", Out="z")
    assert (plain.inputs, plain.outputs, plain.attributes) == (["a", "b"], ["z"], {})
    assert plain == troupe.Operator("add_two", Out="z", Y="b", X="a")
    layer = troupe.Operator("fc", X=["x1", "x2"], W=("w1", "w2"), b="b", Y="y")
    assert layer.attributes["input_format"] == [0, 2, 4, 5]
    step = troupe.Operator(
        "momentum", Gradients="g", Weights="w", Velocity="v", rate=np.float32(2), nesterov=True
    )
    assert (step.attributes["rate"], step.attributes["nesterov"]) == (2, True)


@pytest.mark.parametrize(
    ("kind", "arguments", "named"),
    [
        ("add_too", {}, "did you mean 'add_two'"),
        ("add_two", {"X": "a", "Out": "z"}, "'Y'"),
        ("add_two", {"X": "a", "Y": "b", "Out": "z", "Z": "c"}, "'Z'"),
        ("add_two", {"X": None, "Y": "b", "Out": "z"}, "'X' cannot be None"),
        ("sgd", {"Gradients": "g", "Weights": "w", "rate": 1, "step": 1.5}, "'step'"),
        ("sgd", {"Gradients": "g", "Weights": "w", "rate": -1}, "'rate'"),
    ],
)
def test_a_bad_operator_is_named(kind, arguments, named):
    with pytest.raises(troupe.Error, match=named):
        troupe.Operator(kind, **arguments)


def test_a_device_runs_operators_on_its_variables_and_on_ours(node):
    cpu = troupe.Device(node, "cpu")
    assert cpu.info in troupe.devices(node) and "add_two" in cpu.info.kernels
    cpu.write("a", np.arange(3, dtype="f4"))
    total = np.zeros(3, "f4")
    add = troupe.Operator("add_two", X="a", Y="b", Out="z")
    cpu.run([add, troupe.Operator("cast", X="z", Out="half", to="bfloat16")], b=np.ones(3, "f4"), z=total)
    assert_allclose(total, [1, 2, 3])
    cpu.write("copy", cpu.read("half"))  # NumPy has no such type, so it goes by DLPack.
    cpu.run([troupe.Operator("cast", X="copy", Out="wide", to="float64")])
    assert_array_equal(cpu.read("wide"), [1, 2, 3])
