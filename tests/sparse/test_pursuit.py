import pytest
import torch
from scipy.linalg import hadamard
from scipy.optimize import linprog
from torch.testing import assert_close

from tests.sparse.oracle import least_l1
from torchhdr.sparse import basis_pursuit, haar_basis, implicit, l1_analysis, l1_synthesis, pursuit

REAL, COMPLEX = torch.float64, torch.complex128
TIGHT = {"tolerance": 1e-10, "max_iterations": 3000}
both_fields = pytest.mark.parametrize("dtype", [REAL, COMPLEX], ids=["real", "complex"])
both_noises = pytest.mark.parametrize("noise_level", [0.0, 0.4])


def matrix(values):
    return values


def functions(values):
    return (lambda x: x @ values.mT, lambda y: y @ values.conj())


both_forms = pytest.mark.parametrize("form", [matrix, functions])


def draw(*shapes, dtype=REAL, device="cpu"):
    return [torch.randn(shape, dtype=dtype).to(device) for shape in shapes]


def sparse_rows(n_signals, n_features, n_nonzero, dtype=REAL):
    x = torch.randn(n_signals, n_features, dtype=dtype)
    return x * (torch.rand(x.shape).argsort() < n_nonzero)


def check_gradient(solve, *inputs):
    """Run gradcheck over all inputs as one real vector, which takes few solves."""
    parts = [torch.view_as_real(t) if t.is_complex() else t for t in inputs]

    def solution(vector):
        pieces = zip(vector.split([p.numel() for p in parts]), parts, inputs, strict=True)
        shaped = [(piece.view_as(part), t.is_complex()) for piece, part, t in pieces]
        result = solve(*(torch.complex(*p.unbind(-1)) if paired else p for p, paired in shaped))
        assert result.converged.all()
        return torch.view_as_real(result.solution.to(COMPLEX))

    vector = torch.cat([part.flatten() for part in parts]).requires_grad_()
    assert torch.autograd.gradcheck(solution, vector, eps=1e-4, fast_mode=True)


def assert_matches(result, expected):
    assert result.converged.all()
    # Where the objective is curved, cvxpy's 1e-8 on it leaves 1e-4 on the solution.
    assert_close(result.solution, expected, atol=5e-4, rtol=0)


@both_fields
@both_noises
@both_forms
def test_basis_pursuit_matches_cvxpy(dtype, noise_level, form, device):
    a, y = draw((8, 20), (3, 8), dtype=dtype, device=device)
    result = basis_pursuit(form(a), y, noise_level=noise_level)
    assert_matches(result, torch.stack([least_l1(a, row, noise_level) for row in y]))


@both_fields
@both_noises
@both_forms
def test_analysis_matches_cvxpy(dtype, noise_level, form, device):
    a, w, y = draw((6, 10), (14, 10), (6,), dtype=dtype, device=device)
    result = l1_analysis(form(a), form(w), y, noise_level=noise_level)
    assert_matches(result, least_l1(a, y, noise_level, w))


@both_fields
@both_forms
@pytest.mark.parametrize("dictionary_form", [matrix, functions])
def test_synthesis_matches_cvxpy(dtype, form, dictionary_form, device):
    a, d, y = draw((6, 10), (10, 16), (6,), dtype=dtype, device=device)
    result = l1_synthesis(form(a), dictionary_form(d), y, noise_level=0.3)
    assert_matches(result, d @ least_l1(a @ d, y, 0.3))


@both_forms
def test_synthesis_recovers_a_signal_whose_coefficients_are_not_unique(form):
    (a,), x = draw((20, 40)), sparse_rows(2, 40, 3)
    twice = torch.eye(40, dtype=REAL).repeat(1, 2)
    assert_matches(l1_synthesis(form(a), twice, x @ a.T), x)


def test_total_variation_recovers_steps_and_constants():
    (a,), x = draw((24, 60)), sparse_rows(3, 60, 3).cumsum(1)
    x[0] = 2.0
    assert_matches(l1_analysis(a, torch.eye(60).diff(dim=0), x @ a.T), x)


def test_functions_may_take_real_images_to_complex_measurements():
    index, haar = torch.randperm(64)[:14], haar_basis((8, 8))
    a = torch.fft.fft2(torch.eye(64, dtype=REAL).view(64, 8, 8), norm="ortho").flatten(1).T[index]
    pair = (lambda x: x.flatten(1).to(COMPLEX) @ a.T, lambda y: (y @ a.conj()).real.view(-1, 8, 8))
    w = haar.adjoint(torch.eye(64, dtype=REAL).view(64, 8, 8)).flatten(1).T
    y = pair[0](torch.randn(1, 8, 8, dtype=REAL))[0]
    least = (w @ least_l1(a, y, 0.1, w, real=True)).abs().sum()
    for solve, basis in [(l1_synthesis, haar), (l1_analysis, haar[::-1])]:
        image = solve(pair, basis, y, noise_level=0.1).solution
        assert (image.shape, image.dtype) == ((8, 8), REAL)
        assert_close(haar.adjoint(image).abs().sum(), least, atol=0, rtol=1e-5)


@both_noises
def test_compiled_path_matches_the_plain_solver(noise_level, monkeypatch):
    (a,), x = draw((20, 50)), torch.cat([sparse_rows(3, 50, 4), sparse_rows(3, 50, 30)])
    with monkeypatch.context() as patch:
        patch.delattr(pursuit, "solve_with_matrix")  # so that no fallback hides a fault
        compiled = basis_pursuit(a, x @ a.T, noise_level=noise_level)
    monkeypatch.setattr(pursuit, "can_run_compiled", lambda _: False)
    plain = basis_pursuit(a, x @ a.T, noise_level=noise_level, tolerance=1e-9)
    assert compiled.gap.max() < 1e-12
    assert_close(compiled.solution, plain.solution, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(12, 30).sign(),
        lambda: (torch.rand(12, 30) < 0.3).float(),
        lambda: torch.tensor(hadamard(32))[torch.randperm(32)[:12], :30],
        lambda: torch.randn(12, 10).repeat(1, 3),
        lambda: torch.randn(6, 30).repeat(2, 1),
        lambda: torch.randn(12, 30) * torch.logspace(-3, 3, 30),
        lambda: torch.randn(12, 30) * torch.logspace(-3, 3, 12)[:, None],
        lambda: torch.randn(40, 30),
    ],
    ids=["signs", "binary", "hadamard", "twins", "repeats", "columns", "rows", "tall"],
)
def test_ties_and_bad_scaling_reach_the_value_of_highs(make):
    a = make().double()
    y = sparse_rows(12, 30, 6).sign() @ a.T
    result = basis_pursuit(a, y)
    signed = torch.cat([a, -a], 1).numpy()
    values = [linprog(60 * [1], A_eq=signed, b_eq=row).fun for row in y.numpy()]
    assert result.converged.all()
    assert_close(result.solution.abs().sum(1), torch.tensor(values, dtype=REAL), atol=0, rtol=1e-5)


@both_fields
@both_noises
@pytest.mark.parametrize(
    ("solve", "shapes", "form"),
    [
        (basis_pursuit, [(3, 6)], matrix),
        (basis_pursuit, [(3, 6)], functions),
        (l1_synthesis, [(3, 4), (4, 6)], matrix),
        (l1_analysis, [(3, 5), (7, 5)], matrix),
    ],
    ids=["matrix", "functions", "synthesis", "analysis"],
)
def test_gradients_match_finite_differences(dtype, noise_level, solve, shapes, form, device):
    def solve_with(level, y, *maps):
        return solve(*map(form, maps), y, noise_level=noise_level * level, **TIGHT)

    level = torch.tensor(1.0, dtype=REAL, device=device)
    check_gradient(solve_with, level, *draw((2, 3), *shapes, dtype=dtype, device=device))


@both_fields
@both_forms
def test_exact_recovery_has_the_gradient_of_the_identity(dtype, form):
    a, weights = draw((24, 50), (2, 50), dtype=dtype)
    x = sparse_rows(2, 50, 3, dtype).requires_grad_()
    found = basis_pursuit(form(a.requires_grad_()), x @ a.T).solution
    (found * weights.conj()).real.sum().backward()
    assert_close(x.grad[x != 0], weights[x != 0])
    assert_close(a.grad, torch.zeros_like(a), atol=1e-4, rtol=0)


@both_fields
@both_forms
def test_zero_is_the_answer_within_the_noise(dtype, form):
    a, y = draw((5, 9), (4, 5), dtype=dtype)
    y[0] = 0
    levels = torch.tensor([0.0, 50.0, torch.inf, 0.1])
    result = basis_pursuit(form(a), y.requires_grad_(), noise_level=levels)
    result.solution.real.sum().backward()
    assert result.converged.all()
    assert result.solution.any(1).tolist() == y.grad.any(1).tolist() == [False, False, False, True]


@both_fields
@both_forms
def test_infeasible_measurements_are_refused_until_the_noise_covers_them(dtype, form):
    a, y = draw((4, 9), (8,), dtype=dtype)
    a, distance = a.repeat(2, 1), float((y[:4] - y[4:]).norm() / 2**0.5)
    with pytest.raises(ValueError, match=f"infeasible.* {distance / y.norm():.3g} times"):
        basis_pursuit(form(a), y, noise_level=0.9 * distance)
    level = 1.1 * distance
    assert_matches(basis_pursuit(form(a), y, noise_level=level), least_l1(a, y, level))
    check_gradient(lambda a, y: basis_pursuit(form(a), y, noise_level=level, **TIGHT), a, y)


@both_forms
def test_a_nearly_singular_blur_is_undone(form):
    grid = torch.arange(40, dtype=REAL)
    a = (-(((grid - grid[:, None]) / 4) ** 2)).exp().to(COMPLEX)
    y = a[:, 10] - 2j * a[:, 25] + 0.05 * torch.randn(40, dtype=COMPLEX)
    assert_matches(basis_pursuit(form(a), y, noise_level=0.4), least_l1(a, y, 0.4))


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(("gain", "size"), [(1, 1), (1e-6, 1e-15), (1e6, 1e15)])
def test_single_precision_works_in_any_units(form, dtype, gain, size):
    a, x = gain * torch.randn(24, 50, dtype=dtype), sparse_rows(3, 50, 3, dtype)
    result = basis_pursuit(form(a), size * x @ a.T)
    assert result.converged.all()
    assert_close(result.solution / size, x, atol=1e-3, rtol=0)


@both_forms
@pytest.mark.parametrize("batch", [(), (0,), (2, 1, 3)])
def test_batch_shape_is_kept(form, batch):
    result = basis_pursuit(form(torch.randn(3, 5)), torch.randn(*batch, 3))
    assert result.solution.shape == (*batch, 5)
    assert result.converged.shape == result.gap.shape == batch


@both_forms
def test_global_state_and_inputs_are_left_alone(form):
    a, y = torch.randn(5, 9), torch.randn(2, 5)
    before = (a.clone(), y.clone(), torch.get_rng_state())
    expected = basis_pursuit(form(a), y)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert_close(basis_pursuit(form(a), y), expected, atol=0, rtol=0)
    assert_close((a, y, torch.get_rng_state()), before, atol=0, rtol=0)


@both_forms
def test_running_out_of_iterations_is_reported(form):
    a, y = draw((20, 50), (20,))
    with pytest.warns(RuntimeWarning, match="1 of 1 signals did not converge") as caught:
        result = basis_pursuit(form(a), y, max_iterations=3)
    assert caught[0].filename == __file__
    assert (bool(result.converged), result.n_iterations) == (False, 3)
    assert 1e-3 < result.gap < torch.inf


@both_fields
@both_noises
def test_functions_may_have_rows_in_any_units(dtype, noise_level):
    a, y = draw((8, 20), (8,), dtype=dtype)
    units = torch.logspace(-1.5, 1.5, 8)
    a, y = a * units[:, None], y * units
    result = basis_pursuit(functions(a), y, noise_level=noise_level, tolerance=1e-8)
    assert_matches(result, least_l1(a, y, noise_level))


@both_fields
@both_noises
@pytest.mark.parametrize("with_analysis", [False, True])
def test_direct_gradients_match_those_of_minres(dtype, noise_level, with_analysis, monkeypatch):
    a, w, y = draw((3, 5), (7, 5), (2, 3), dtype=dtype)
    solve, maps = (l1_analysis, (a, w)) if with_analysis else (basis_pursuit, (a,))
    loss = solve(*maps, y.requires_grad_(), noise_level=noise_level).solution.real.sum()
    expected = torch.autograd.grad(loss, y, retain_graph=True)
    monkeypatch.setattr(implicit, "_ITERATIONS_PER_UNKNOWN", 0)
    assert_close(torch.autograd.grad(loss, y), expected)


def test_gradient_is_exact_when_measurements_barely_determine_the_solution(monkeypatch):
    left, right = (torch.linalg.qr(m).Q for m in draw((150, 150), (150, 150)))
    a, (x, weights) = left * torch.logspace(0, -8, 150) @ right, draw((150,), (150,))
    y = (a @ x).requires_grad_()
    loss = basis_pursuit(a, y).solution @ weights
    expected = torch.linalg.solve(a.T, weights)
    (found,) = torch.autograd.grad(loss, y, retain_graph=True)
    assert (found - expected).norm() < 1e-4 * expected.norm()
    monkeypatch.setattr(implicit, "_MAX_ENTRIES", 0)
    monkeypatch.setattr(implicit, "_MAX_ITERATIONS", 5)
    with pytest.raises(RuntimeError, match="barely determined"):
        loss.backward()


@both_forms
def test_chunks_change_neither_solutions_nor_gradients(form, monkeypatch):
    a, y = draw((4, 9), (5, 4))
    results = []
    for size in (5, 2):
        monkeypatch.setattr(pursuit, "_SIGNALS_PER_CHUNK", size)
        x = basis_pursuit(form(a.requires_grad_()), y, noise_level=torch.arange(5) / 9).solution
        results.append((x, *torch.autograd.grad(x.sum(), a)))
    assert_close(*results, atol=1e-4, rtol=0)


A, Y = torch.eye(3, 5), torch.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: basis_pursuit(A.T, Y), ValueError, "operator must have 3 rows"),
        (lambda: basis_pursuit(A[None], Y), ValueError, "must have 2 dimensions"),
        (lambda: basis_pursuit(0 * A, Y), ValueError, "infeasible"),
        (lambda: basis_pursuit(functions(0 * A), Y), ValueError, "infeasible"),
        (lambda: basis_pursuit(A.numpy(), Y), TypeError, "pair of functions"),
        (lambda: basis_pursuit(A, Y.numpy()), TypeError, "y must be a dense tensor"),
        (lambda: basis_pursuit(A, Y * torch.nan), ValueError, "y holds NaN"),
        (lambda: basis_pursuit(A, Y, noise_level=-1), ValueError, "0 or more"),
        (lambda: basis_pursuit(A, Y, noise_level=Y), ValueError, "batch's shape"),
        (lambda: basis_pursuit(A, Y, tolerance=0), ValueError, "tolerance must be positive"),
        (lambda: basis_pursuit(functions(A.T), Y), ValueError, "does not accept"),
        (lambda: basis_pursuit((torch.fft.fft, torch.fft.ifft), Y * 1j), ValueError, "not adjoint"),
        (lambda: basis_pursuit((lambda x: x, lambda y: y @ A), Y), ValueError, "undo each other"),
        (lambda: l1_synthesis(A, A, Y), ValueError, "dictionary must have 5 rows"),
        (lambda: l1_analysis(A, A.T, Y), ValueError, "analysis must have 5 columns"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_functions_in_single_precision_may_have_any_unit(unit):
    matrix = unit * torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    x = (torch.arange(50) < 3).float()
    result = basis_pursuit((lambda v: v @ matrix.T, lambda v: v @ matrix), matrix @ x)
    assert result.converged
    assert (result.solution - x).abs().max() < 1e-3
