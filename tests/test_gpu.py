"""What a GPU changes. The arithmetic and the answer to full memory are tested on a CPU too."""

import gc
import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import brainib
from brainib_client.engine import Engine
from brainib_client.learner import Learner
from brainib_core.models import information
from brainib_core.models.brainib import BrainIB
from brainib_core.models.settings import SETTINGS, BrainIBSettings
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import LocalWork, Subjects, contribution, score
from brainib_core.training.memory import Room
from brainib_core.training.replay import Replays
from brainib_core.training.stacked import contributions_together
from brainib_server import app
from cpu_graphs import replay_on_the_cpu
from helpers import explained, model_and_batch, needs_cuda, noise, outcome, run

SHORT = {"model": {"name": "brainib"}, "training": {"rounds": 2}, "selection": {"enabled": False}}


def both_traces(monkeypatch, points):
    """The information and its gradient, from eigenvalues and then as a GPU computes them."""
    for trace in (information.trace_by_eigenvalues, information.trace_by_products):
        with monkeypatch.context() as patch:
            patch.setattr(information, "trace_by_eigenvalues", trace)
            value = information.mutual_information(*(given := points.double().requires_grad_()))
        yield value.item(), torch.autograd.grad(value, given)[0]


@given(st.integers(0, 999), st.integers(2, 80), st.sampled_from([1, 2, 24, 300]), st.sampled_from([1, 2]))
def test_information_from_products_is_that_from_eigenvalues(seed, size, width, copies):
    points = torch.randn(2, size, width, generator=noise(seed)).repeat(1, copies, 1)
    (exact, exact_gradient), (value, gradient) = both_traces(pytest.MonkeyPatch(), points)
    assert value == pytest.approx(exact, abs=1e-5)
    assert (gradient - exact_gradient).norm() <= 1e-3 * exact_gradient.norm() + 1e-6


@pytest.mark.parametrize("spread", [0, 1e-9, 1e-7, 1e-5])
def test_products_stay_finite_where_rounding_makes_eigenvalues_negative(monkeypatch, spread):
    clusters = torch.randn(2, 2, 8, generator=noise(), dtype=torch.float64).repeat(1, 16, 1)
    _, (value, gradient) = both_traces(monkeypatch, clusters + spread * torch.randn(2, 32, 8, generator=noise(1)))
    assert abs(value) < 5  # The bits of 32 subjects.
    assert gradient.isfinite().all()


@pytest.fixture
def capacity(monkeypatch):
    """Return the function that makes memory hold so many graphs of all stacked jobs, and the batches that fitted."""
    forward, means, jobs = BrainIB.forward, Learner._means, [1]

    def limit(graphs):
        trained = []

        def counting(learner, request, weights, rows):
            jobs[0] = len(rows)
            return means(learner, request, weights, rows)

        def limited(model, views, noise=None):
            size, training = len(views[0][0]), noise is not None
            if size * (jobs[0] if training else 1) > graphs:
                raise torch.OutOfMemoryError
            trained.extend([size] * training)
            return forward(model, views, noise)

        monkeypatch.setattr(Learner, "_means", counting)
        monkeypatch.setattr(BrainIB, "forward", limited)
        return trained

    return limit


def short_run(cohort, out, **options):
    return run(*cohort, out, SHORT, **{"device": "cpu", "precision": "float32", "workers": 1} | options)


def test_full_memory_first_stacks_fewer_jobs_which_keeps_the_result(cohort, tmp_path, capacity, caplog):
    roomy = short_run(cohort, tmp_path / "roomy")
    batches = capacity(24)
    tight = short_run(cohort, tmp_path / "tight")
    assert set(batches) == {24, 20, 16}
    assert [re.search(r"jobs (\d) at a time", line)[1] for line in caplog.messages] == ["2", "1"] * 3  # Once a site.
    torch.testing.assert_close(
        *(load_file(own.folder / "model.safetensors") for own in (roomy, tight)), atol=1e-4, rtol=0
    )


def test_then_batches_shrink_in_training_scoring_and_explaining(cohort, tmp_path, capacity, caplog):
    batches = capacity(6)
    results = run(*cohort, tmp_path / "run", SHORT | {"explain": {"splits": 0}}, device="cpu", workers=1, explain=True)
    assert set(batches) == {5, 6}
    assert "batches of 6, which changes the result" in caplog.text
    assert re.search("batches of [456], which changes only the rounding", caplog.text)  # By who is scored first.
    assert results.overall.n == 60
    assert explained(results.folder).arrays["importance"].any()


def test_batches_never_fall_below_min_group_and_the_run_resumes_with_more_memory(cohort, tmp_path, capacity):
    batches = capacity(4)
    with pytest.raises(brainib.BrainibError, match=r"OUT_OF_MEMORY.*--device cpu"):
        short_run(cohort, tmp_path / "run")
    assert batches == []
    capacity(100)
    assert short_run(cohort, tmp_path / "run").overall.n == 60


def test_graphs_that_do_not_fit_on_the_device_are_a_clear_error(cohort, tmp_path, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(BrainIB, "graph", full)
    with pytest.raises(brainib.BrainibError, match="memory is too small"):
        short_run(cohort, tmp_path / "run")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """A device that replays its steps."""
    if request.param == "cpu":
        replay_on_the_cpu(monkeypatch)
    return request.param


def loaded(device, settings, **sizes):
    model, views, labels = model_and_batch(settings, **sizes)
    return FlatModel(model.to(device)), Subjects([tuple(part.to(device) for part in views[0])], labels.to(device))


def rounds(flat, subjects, bf16):
    """Two rounds of each kind of work, with other weights and draws in each, and batches of two sizes."""
    start, found = flat.state.clone(), []
    for seed in range(2):
        draws, decay = torch.Generator(start.device).manual_seed(seed), flat.decay(50)
        for epochs in (0, 1):
            work = LocalWork(epochs, 8, 5, 1e-3, 0.01 * epochs, bf16)
            found += [contribution(flat, subjects, decay, work, draws), score(flat, subjects)]
        if flat.model.stacks:
            states = torch.stack([flat.parameters, flat.parameters / 2])
            found.append(contributions_together(flat, states, subjects, decay, work, draws))
    flat.state.copy_(start)
    return found


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_steps_never_wait_for_the_device_and_replays_are_the_direct_calls(device, name, bf16, monkeypatch):
    if bf16 and device == "cpu":
        pytest.skip("most CPUs emulate bf16, slowly")
    shallow = {"layers": 2, "hidden": 16} if (name, device) == ("brainib-paper", "cpu") else {}
    flat, subjects = loaded(device, SETTINGS[name](name=name, **shallow), regions=12, size=15)
    with monkeypatch.context() as patch:
        patch.setattr("brainib_core.training.replay._MOST_GRAPHS", 0)
        direct = rounds(flat, subjects, bf16)
    torch.testing.assert_close(rounds(flat, subjects, bf16), direct, rtol=0, atol=0)  # This records them.
    torch.cuda.set_sync_debug_mode("error")
    try:
        replayed = rounds(flat, subjects, bf16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(flat.replays) == 3 * flat.model.replayable + 2 * flat.model.stacks
    torch.testing.assert_close(replayed, direct, rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize("evaluate", ["loso", "kfold"])
@pytest.mark.parametrize("model", ["brainib", "brainib-paper", "linear"])
def test_a_sites_round_waits_only_for_its_reply(cohort, tmp_path, monkeypatch, model, evaluate):
    train, asked = Learner.train, []

    def keeping(learner, *arguments):
        asked.append((learner, *arguments))
        return train(learner, *arguments)

    def before_closing(engine, *exception, close=Engine.__exit__):
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert train(*asked[-1]).any()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            close(engine)

    monkeypatch.setattr(Learner, "train", keeping)
    monkeypatch.setattr(Engine, "__exit__", before_closing)
    run(*cohort, tmp_path, model=model, evaluate=evaluate, rounds=2, selection=False, device="cuda")


@needs_cuda
def test_a_gradient_on_cuda_is_the_cpus():
    settings, work = BrainIBSettings(mask=False, dropout=0, beta=1.0), LocalWork(0, 64, 5, 0, 0, bf16=False)
    cpu, cuda = (
        contribution(flat, subjects, flat.decay(50), work, torch.Generator(flat.state.device)).cpu()
        for flat, subjects in (loaded(device, settings, regions=30, size=50) for device in ("cpu", "cuda"))
    )
    assert (cuda - cpu).norm() < 1e-4 * cpu.norm()


@needs_cuda
@pytest.mark.parametrize("model", ["brainib", "brainib-paper", "mgin"])
def test_neither_restarts_nor_workers_change_a_result_on_cuda(cohort, tmp_path, monkeypatch, model):
    def save_then_stop(path, checkpoint, save=app.save_checkpoint):
        save(path, checkpoint)
        if checkpoint.round == 3:
            raise KeyboardInterrupt

    options = {"model": model, "rounds": 6, "selection": False, "device": "cuda"}
    undisturbed = run(*cohort, tmp_path / "undisturbed", workers=1, **options)
    monkeypatch.setattr(app, "save_checkpoint", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        run(*cohort, tmp_path / "run", workers=5, **options)
    assert outcome(run(*cohort, tmp_path / "run", workers=3, **options).folder) == outcome(undisturbed.folder)


@pytest.mark.parametrize("fault", ["waits", "differs"])
def test_a_step_that_no_graph_can_repeat_is_called_directly(device, fault, caplog):
    total, calls = torch.zeros(1, device=device), itertools.count(1)

    def step(views, noise):
        return [total.add_(views[0][0].item() if fault == "waits" else next(calls)).clone()]

    replays = Replays([total], enabled=True)
    found = [replays.run("add", step, [(torch.ones_like(total),)])[0].item() for _ in range(3)]
    assert found == ([1, 2, 3] if fault == "waits" else [1, 4, 8])  # The capture was the second call.
    assert caplog.text.count("without CUDA graphs") == 1


def test_graphs_give_back_their_memory_before_anything_shrinks(device, caplog):
    (flat, subjects), room = loaded(device, BrainIBSettings()), Room(12, 5, jobs=4)
    scores = [score(flat, subjects) for _ in range(2)]

    def attempt():
        if len(flat.replays):
            raise torch.OutOfMemoryError
        return score(flat, subjects)

    torch.testing.assert_close(room.run(attempt, 12, 4), scores[0])
    assert (room.batch, room.jobs, len(caplog.messages)) == (12, 4, 1)


@needs_cuda
def test_a_real_lack_of_memory_gives_a_smaller_batch(caplog):
    flat, subjects = loaded("cuda", SETTINGS["brainib-paper"](), regions=100, size=256)
    room, decay = Room(256, 5), flat.decay(256)

    def attempt():
        return contribution(flat, subjects, decay, LocalWork(0, room.batch, 5, 0, 0, False), torch.Generator("cuda"))

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3e8) / torch.cuda.mem_get_info()[1])
    try:
        assert room.run(attempt, len(subjects)).isfinite().all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 5 <= room.batch < 256
    assert f"batches of {room.batch}" in caplog.text
