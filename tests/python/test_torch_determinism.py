"""The trainer and PyTorch's deterministic algorithms."""

import warnings

import pytest

torch = pytest.importorskip("torch")
Trainer = pytest.importorskip("troupe.torch").Trainer
nn = torch.nn


def settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
        torch.utils.deterministic.fill_uninitialized_memory,
    )


def trainer_of(node, in_loss, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())

    def loss(x):
        mean = model(x.mul_(2)).square().mean()
        in_loss()
        return mean

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, Trainer(node, model, optimizer, torch.rand(16, 2), loss, batch=8, slices=2, **options)


def lacks_an_algorithm():
    torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))


@pytest.mark.parametrize("leaves_early", [False, True])
def test_slices_are_strict_and_the_users_settings_come_back(node, monkeypatch, leaves_early):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before, seen = settings(), set()
    for _ in trainer_of(node, lambda: seen.add(settings()))[1]:
        assert settings() == (True, True, False, False)
        if leaves_early:
            break
    # With warnings only, attention would keep its non-deterministic kernels.
    assert seen == {(True, False, False, False)}
    assert settings() == before


def test_the_settings_last_until_the_last_of_two_trainers_ends(node):
    before = settings()
    first, second = (iter(trainer_of(node, lambda: None, epochs=epochs)[1]) for epochs in (1, 2))
    next(first), next(second), list(first)
    assert settings() == (True, True, False, False)
    list(second)
    assert settings() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_an_operation_without_an_algorithm_is_named_and_changes_no_result(node, workers):
    expected, trainer = trainer_of(node, lambda: None)
    list(trainer)
    model, trainer = trainer_of(node, lacks_an_algorithm, num_workers=workers)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(trainer)
    ours = [str(warning.message) for warning in caught if "deterministic=False" in str(warning.message)]
    assert len(ours) == 1 and "algorithm for put_," in ours[0]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_user_can_opt_out(node):
    before = settings()

    def in_loss():
        assert settings() == before
        lacks_an_algorithm()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(trainer_of(node, in_loss, deterministic=False)[1])) == 2


def test_a_user_who_has_asked_for_errors_gets_them(node):
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="put_ does not have a deterministic"):
            list(trainer_of(node, lacks_an_algorithm)[1])
        assert settings() == (True, False, False, True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_compilers_setting_comes_back(node):
    compiler = pytest.importorskip("torch._inductor.config")
    with compiler.patch(deterministic=True):
        list(trainer_of(node, lambda: None)[1])
        assert compiler.deterministic
