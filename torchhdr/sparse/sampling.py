"""Which rows of a unitary matrix to measure (Adcock, Boyer and Brugiapaglia, 2021)."""

import itertools
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchhdr.core.checks import check_counts, check_fitted, check_shares
from torchhdr.core.draws import permutation, seeded
from torchhdr.core.fitted import FittedModule
from torchhdr.sparse.checks import check_numbers, common_dtype
from torchhdr.sparse.haar import haar_basis, haar_levels


def sampling_density(
    basis: Tensor,
    *,
    support: Tensor | None = None,
    levels: Tensor | None = None,
    sparsity: Sequence[float] | Tensor | None = None,
    blocks: Tensor | None = None,
    hedge: float = 0.1,
) -> Tensor:
    """Give the probabilities of rows, or of blocks of rows, that need the fewest draws.

    The prior is a ``support``, or ``sparsity`` in ``levels``, or nothing. With ``B`` a block:

    - known support ``S``: the squared spectral norm of ``B[:, S]``;
    - levels: the sum over levels of their sparsity times the largest squared norm of one
      of their columns of ``B``, which bounds the above for every such support;
    - no prior: the largest squared norm of a column of ``B``.

    Args:
        basis: ``(n_rows, n_features)``, unitary, from coefficients to all possible measurements.
        support: Boolean, ``(n_features,)``; or ``(n_examples, n_features)``, to average over.
        levels: ``(n_features,)``, each coefficient's level, from 0.
        sparsity: ``(n_levels,)``, the number of non-zero coefficients in each.
        blocks: ``(n_rows,)``, each row's block, from 0. If None, each row is its own.
        hedge: The share that goes to the density without a prior, so that a wrong prior
            leaves no row unseen.

    Returns:
        ``(n_blocks,)``, with sum 1.

    Example:
        >>> sampling_density(torch.eye(4), support=torch.tensor([True, True, False, False]))
        tensor([0.4750, 0.4750, 0.0250, 0.0250])
    """
    check_numbers("basis", basis, ndim=2)
    if (levels is None) != (sparsity is None) or not (support is None or levels is None):
        raise ValueError("Give one prior: either support, or both levels and sparsity.")
    check_shares(hedge=hedge, ends=True)
    basis = basis.detach().to(common_dtype(basis))
    energy = basis.abs().square()
    if blocks is not None:
        n_blocks = _count_labels("blocks", blocks, basis.shape[:1])
        blocks = blocks.to(basis.device, torch.long)
        energy = energy.new_zeros(n_blocks, basis.shape[1]).index_add_(0, blocks, energy)
    plain = prior = energy.amax(1)
    if support is not None:
        if support.dtype != torch.bool or support.shape[-1:] != basis.shape[1:]:
            raise ValueError(
                f"support must be boolean, with {basis.shape[1]} columns; "
                f"got {support.dtype} of shape {tuple(support.shape)}."
            )
        examples = support.reshape(-1, basis.shape[1]).to(basis.device)
        if blocks is None:
            prior = energy @ examples.sum(0).to(energy.dtype)
        else:
            parts = basis[blocks.argsort()].split(blocks.bincount().tolist())
            prior = torch.stack([_summed_squared_norms(part, examples) for part in parts])
    if levels is not None:
        n_levels = _count_labels("levels", levels, basis.shape[1:])
        counts = torch.as_tensor(sparsity, dtype=energy.dtype, device=energy.device)
        if counts.shape != (n_levels,) or not ((counts >= 0) & counts.isfinite()).all():
            raise ValueError(f"sparsity must be {n_levels} counts, one a level; got {sparsity}.")
        level = levels.to(energy.device, torch.long).expand_as(energy)
        coherence = energy.new_zeros(len(energy), n_levels).scatter_reduce_(
            1, level, energy, "amax"
        )
        prior = coherence @ counts
    if not prior.sum() > 0:
        raise ValueError("There is nothing to measure: the prior or the basis is all zeros.")
    return torch.lerp(prior / prior.sum(), plain / plain.sum(), hedge)


def fourier_haar_density(
    shape: Sequence[int],
    *,
    sparsity: Sequence[float] | Tensor | None = None,
    blocks: Tensor | None = None,
    hedge: float = 0.1,
) -> Tensor:
    """Give :func:`sampling_density` for frequencies and Haar wavelets, without their matrix.

    Args:
        shape: The signal's; powers of two.
        sparsity: A count for each level of :func:`haar_levels`.
        blocks: Of this ``shape``, in the layout of ``torch.fft.fftn``; so is the result if None.
        hedge: As in :func:`sampling_density`.
    """
    levels, dictionary = haar_levels(shape), haar_basis(shape)
    if blocks is not None:
        _count_labels("blocks", blocks, levels.shape)
    # Wavelets of one level and orientation are shifts, so one has the spectrum of them all.
    places: set[tuple[int, ...]] = set()
    for depth in range(1, max(shape).bit_length() + 1):
        places.update(itertools.product(*((0, size >> depth) for size in shape)))
    index = torch.tensor(sorted(places)).T
    atoms = torch.zeros(index.shape[1], *shape)
    atoms[torch.arange(len(atoms)), *index] = 1
    spectra = torch.fft.fftn(dictionary.forward(atoms), s=tuple(shape), norm="ortho")
    density = sampling_density(
        spectra.flatten(1).T,
        levels=None if sparsity is None else levels[*index],
        sparsity=sparsity,
        blocks=None if blocks is None else blocks.flatten(),
        hedge=hedge,
    )
    return density.view(tuple(shape)) if blocks is None else density


def _summed_squared_norms(block: Tensor, supports: Tensor) -> Tensor:
    norms = [torch.linalg.matrix_norm(block[:, support], 2) for support in supports]
    return torch.stack(norms).square().sum()


def _count_labels(name: str, labels: Tensor, shape: torch.Size) -> int:
    if labels.shape != shape or labels.is_floating_point() or (labels < 0).any():
        raise ValueError(
            f"{name} must hold integers from 0, in shape {tuple(shape)}; "
            f"got {labels.dtype} of shape {tuple(labels.shape)}."
        )
    return int(labels.max()) + 1


class SamplingMask(FittedModule):
    """Keep a random choice of entries. ``(mask, mask.adjoint)`` is an operator for the solvers.

    ``SamplingMask()`` is empty, ready to load a state dict.

    Shape:
        input: ``(*, *shape)``, all possible measurements
        output: ``(*, n_kept)``

    Attributes:
        kept: Boolean, of that ``shape``.
        weights: ``(n_kept,)``. Times these, measurements keep inner products on average.

    Example:
        >>> mask = SamplingMask.from_density(torch.tensor([0.5, 0.0, 0.5]), 2)
        >>> mask(torch.tensor([7.0, 8.0, 9.0]))
        tensor([7., 9.])
    """

    kept: Tensor
    index: Tensor  # (n_kept,), which spares each call a search of the mask
    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("kept", dtype=torch.bool)
        self.register_empty("index", dtype=torch.long)
        self.register_empty("weights")

    @classmethod
    def from_density(
        cls,
        density: Tensor,
        n_draws: int,
        *,
        blocks: Tensor | None = None,
        replacement: bool = False,
        seed: int = 0,
    ) -> Self:
        """Draw entries, or whole blocks of them.

        Args:
            density: In proportion to each entry's probability, or to each block's.
            n_draws: How many to draw.
            blocks: Each entry's block, which indexes ``density``.
            replacement: Whether draws are independent, as in the theory; a repeat then only
                raises a weight. If not, exactly ``n_draws`` are kept, each with a probability
                in proportion to its density, up to 1.
            seed: Of the draws.
        """
        check_numbers("density", density)
        if density.is_complex() or (density < 0).any() or not density.any():
            raise ValueError("density must be real, nowhere below 0, and somewhere above.")
        n_blocks = density.numel()
        if blocks is not None and _count_labels("blocks", blocks, blocks.shape) != n_blocks:
            raise ValueError(
                f"density has {n_blocks} blocks, so blocks must run to {n_blocks - 1}."
            )
        n_possible = torch.inf if replacement else int(density.count_nonzero())
        check_counts(n_draws=n_draws)
        if n_draws > n_possible:
            raise ValueError(f"n_draws must be from 1 to {n_possible}; got {n_draws}.")

        chance = density.detach().flatten().to("cpu", torch.float64)
        draw = _draw_independently if replacement else _draw_distinct
        count, expected = draw(chance / chance.sum(), n_draws, seeded(seed))
        weights = (
            (count / expected).nan_to_num(0.0).sqrt().to(density.device, common_dtype(density))
        )
        weights = weights.view(density.shape) if blocks is None else weights[blocks.long()]
        mask = cls()
        mask.kept = weights > 0
        mask.index, mask.weights = mask.kept.flatten().nonzero()[:, 0], weights[mask.kept]
        return mask

    def forward(self, x: Tensor) -> Tensor:
        self._check_shape(x, self.kept.shape)
        return x.flatten(-self.kept.ndim).index_select(-1, self.index)

    def adjoint(self, y: Tensor) -> Tensor:
        """Put the measurements ``y`` back in their places, among zeros."""
        self._check_shape(y, self.index.shape)
        zeros = y.new_zeros(*y.shape[:-1], self.kept.numel())
        return zeros.index_copy(-1, self.index, y).unflatten(-1, self.kept.shape)

    def _check_shape(self, values: Tensor, shape: torch.Size) -> None:
        check_fitted(self, self.kept.numel() > 0, "from_density")
        if values.shape[-len(shape) :] != shape:
            raise ValueError(
                f"This mask needs a shape that ends in {tuple(shape)}; got {tuple(values.shape)}."
            )


def _draw_independently(
    chance: Tensor, n_draws: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Give how often each was drawn, and the mean of that."""
    points = torch.rand(n_draws, dtype=chance.dtype, generator=generator, device="cpu")
    return _count_hits(chance, points), n_draws * chance


def _draw_distinct(
    chance: Tensor, n_draws: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The same for Madow's systematic sampling, in a random order."""
    # If the k likeliest are certain, the rest share n_draws - k; the right k gives the most.
    tails = chance.sort().values.cumsum(0).flip(0)[:n_draws]
    steps = torch.arange(n_draws, dtype=chance.dtype, device="cpu")
    expected = (chance * ((n_draws - steps) / tails).max()).clamp(max=1)
    order = permutation(len(chance), generator)
    start = torch.rand((), dtype=chance.dtype, generator=generator, device="cpu")
    return _count_hits(expected[order], (start + steps) / n_draws)[order.argsort()], expected


def _count_hits(widths: Tensor, points: Tensor) -> Tensor:
    """Lay the widths end to end over [0, 1), and count the points in each."""
    ends = widths.cumsum(0)
    return torch.searchsorted(ends / ends[-1], points, right=True).bincount(minlength=len(widths))
