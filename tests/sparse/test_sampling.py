import math

import pytest
import torch
from torch.testing import assert_close

from torchhdr.sparse import (
    SamplingMask,
    basis_pursuit,
    fourier_haar_density,
    haar_basis,
    haar_levels,
    sampling_density,
)


def fourier_haar(shape):
    atoms = torch.eye(math.prod(shape)).view(-1, *shape)
    return torch.fft.fftn(haar_basis(shape).forward(atoms), s=shape, norm="ortho").flatten(1).T


def test_haar_matches_its_recursive_matrix(device):
    matrix = torch.ones(1, 1)
    for size in (1, 2, 4, 8):
        sums, differences = torch.tensor([[[1.0, 1.0]], [[1.0, -1.0]]]) / 2**0.5
        matrix = torch.cat([matrix.kron(sums), torch.eye(size).kron(differences)])
    assert_close(haar_basis((16,)).forward(torch.eye(16, device=device)).cpu(), matrix)
    assert haar_levels((16,)).tolist() == [0, 0, 1, 1] + 4 * [2] + 8 * [3]


@pytest.mark.parametrize("shape", [(1,), (8, 8), (2, 16), (4, 2, 4)])
def test_haar_is_orthonormal(shape):
    haar, identity = haar_basis(shape), torch.eye(math.prod(shape))
    matrix = haar.forward(identity.view(-1, *shape)).flatten(1)
    assert_close(matrix @ matrix.T, identity)
    assert_close(haar.adjoint(identity.view(-1, *shape)).flatten(1), matrix.T)


def test_known_support_reaches_the_least_possible_coherence(device):
    basis, support = fourier_haar((64,)).to(device), torch.rand(64) < 0.2
    density = sampling_density(basis, support=support, hedge=0)
    energy = basis[:, support].abs().square().sum(1)
    assert_close(energy, density * support.sum())


def test_blocks_weigh_by_their_spectral_norm_over_the_examples():
    basis, blocks = fourier_haar((8, 8)), torch.arange(64) % 8
    supports = torch.rand(3, 64) < 0.2
    supports[0] = False
    grams = [[basis[blocks == k] * support for support in supports] for k in range(8)]
    norms = torch.tensor([sum(torch.linalg.eigvalsh(b @ b.mH)[-1] for b in row) for row in grams])
    density = sampling_density(basis, support=supports, blocks=blocks, hedge=0)
    assert_close(density, norms / norms.sum())


def test_levels_are_no_worse_than_the_published_formula():
    sparsity, k = torch.tensor([2.0, 2, 3, 3, 2, 2, 1, 1]), torch.arange(256)
    band = torch.where(k <= 128, k, 257 - k).clamp(min=1).log2().ceil()
    published = 2**-band * (2 ** -(band[:, None] - torch.arange(8)).abs() @ sparsity)
    support = torch.cat([torch.arange(max(2, 2**p)) < s for p, s in enumerate(sparsity)])
    energy = fourier_haar((256,))[:, support].abs().square().sum(1)
    ours = fourier_haar_density((256,), sparsity=sparsity)
    assert 16 < (energy / ours).max() < (energy / published).max() * published.sum() < 40


@pytest.mark.parametrize("shape", [(32,), (8, 8), (4, 16)])
@pytest.mark.parametrize("in_lines", [False, True])
@pytest.mark.parametrize("in_levels", [False, True])
def test_fourier_haar_density_matches_the_full_matrix(shape, in_lines, in_levels):
    levels = haar_levels(shape).flatten()
    sparsity = 1 + torch.rand(int(levels.max()) + 1) if in_levels else None
    blocks = torch.arange(len(levels)) // 4 if in_lines else None
    expected = sampling_density(
        fourier_haar(shape), levels=levels if in_levels else None, sparsity=sparsity, blocks=blocks
    )
    blocks = blocks.view(shape) if in_lines else None
    assert_close(fourier_haar_density(shape, sparsity=sparsity, blocks=blocks).flatten(), expected)


def test_a_learned_density_recovers_what_uniform_sampling_cannot():
    basis = fourier_haar((128,))
    supports = torch.rand(108, 128) < 0.8 * 2.0 ** -haar_levels((128,))
    x, errors = torch.randn(8, 128) * supports[100:], []
    for density in (sampling_density(basis, support=supports[:100]), torch.ones(128)):
        a = SamplingMask.from_density(density, 40)(basis.T).T
        errors.append((basis_pursuit(a, x.cfloat() @ a.T).solution - x).norm() / x.norm())
    assert errors[0] < 1e-3 < 0.3 < errors[1]


@pytest.mark.parametrize("replacement", [False, True])
def test_weights_make_the_mask_isotropic(replacement):
    density, total = torch.tensor([20.0, 4, 2, 1, 1, 0]), torch.zeros(6)
    for seed in range(1000):
        mask = SamplingMask.from_density(density, 3, replacement=replacement, seed=seed)
        total += mask.adjoint(mask.weights.square())
        assert replacement or len(mask.weights) == 3
    # Three standard errors of the rarest entry.
    assert_close(total / 1000, (density > 0).float(), atol=0.28, rtol=0)


def test_blocks_are_kept_whole(device):
    lines = torch.arange(8, device=device)[:, None].expand(8, 5)
    mask = SamplingMask.from_density(torch.ones(8, device=device), 3, blocks=lines)
    assert sorted(mask.kept.sum(1).tolist()) == 5 * [0] + 3 * [5]
    x = torch.randn(2, 8, 5, dtype=torch.complex64, device=device)
    assert_close(mask(x), x[:, mask.kept])
    assert_close(mask.adjoint(mask(x)), x * mask.kept)


EYE, ONES = torch.eye(4), torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sampling_density(EYE, support=torch.tensor([0, 1])), "must be boolean"),
        (lambda: sampling_density(EYE, support=ONES < 0), "nothing to measure"),
        (lambda: sampling_density(EYE, sparsity=[1]), "one prior"),
        (lambda: sampling_density(EYE, blocks=ONES), "blocks must hold integers"),
        (lambda: sampling_density(EYE, hedge=2), "hedge must be"),
        (lambda: fourier_haar_density((8,), sparsity=[1]), "must be 3 counts"),
        (lambda: fourier_haar_density((12,)), "powers of two"),
        (lambda: haar_basis((8,)).forward(ONES), "needs a shape"),
        (lambda: SamplingMask.from_density(ONES, 5), "from 1 to 4"),
        (lambda: SamplingMask.from_density(-ONES, 1), "nowhere below 0"),
        (lambda: SamplingMask.from_density(ONES, 1, blocks=ONES.long()), "must run to 3"),
        (lambda: SamplingMask.from_density(ONES, 2)(torch.ones(5)), r"ends in \(4,\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
