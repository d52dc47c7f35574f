"""Large dense operations. On a CPU they go to SciPy, whose LAPACK knows symmetry and is up to twice as fast."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import torch
from torch import Tensor

from lvm_lightning.core.numerics import threads
from lvm_lightning.core.numerics.tracing import is_concrete

_CACHED_CELLS = 2**19


def scatter(x: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums of (x - center) and of its outer products: (n, d) -> (d,), (d, d)."""
    if not x.is_cpu or x.numel() * x.shape[1] < 2**26:
        centred = x - center
        return centred.sum(0), centred.T @ centred
    rows, origin = x.numpy(), center.numpy()
    is_central = (origin**2 <= 16 * np.square(rows[:: len(rows) // 100 + 1] - origin).mean(0)).all()
    in_place = is_central and rows.dtype == np.float64 and (rows.flags.c_contiguous or rows.flags.f_contiguous)

    def sums(part: np.ndarray) -> np.ndarray:
        part, both = part if in_place else part - origin, np.empty((1 + len(origin), len(origin)))
        np.matmul(part.T, part, out=both[1:]), np.matmul(np.ones(len(part)), part, out=both[0])
        return both

    # A thread for each share of the rows is a quarter faster than BLAS's own threads on all of them.
    shares = torch.get_num_threads() if in_place else rows.size // _CACHED_CELLS
    both = torch.from_numpy(
        threads.sum_of(sums, np.array_split(rows, max(1, min(shares, len(rows) // len(origin) // 2))))
    )
    if not in_place:
        return both[0], both[1:]
    # Centring after the sums saves a copy of the rows, and costs one digit if the mean is within 4 sd of 0.
    total = both[0] - len(rows) * center
    halfway = total + len(rows) / 2 * center
    return total, both[1:].addr_(halfway, center, alpha=-1).addr_(center, halfway, alpha=-1)


def weighted_products(x: Tensor, weights: Tensor) -> Tensor:
    """Return X' diag(weights) X. Of a large one, the blocks above the diagonal are copied and not computed."""
    weighted, half = x * weights[:, None], x.shape[1] // 2
    if half < 100:
        return weighted.T @ x
    lower = weighted[:, half:].T @ x
    return torch.cat([torch.cat([weighted[:, :half].T @ x[:, :half], lower[:, :half].T], 1), lower])


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.from_numpy(a.numpy() @ b.numpy()) if a.is_cpu else a @ b


def top_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest eigenvalues of a symmetric matrix in falling order, and their vectors as columns."""
    size = len(matrix)
    if matrix.is_cpu and size > 200 and count < size // 5:
        with threads.only("torch" if size <= 1000 else "both"):  # SciPy's threads gain little, and spin on afterwards
            found = scipy.linalg.eigh(matrix.numpy(), subset_by_index=(size - count, size - 1), check_finite=False)
        values, vectors = map(torch.from_numpy, found)
    else:
        values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0)[:count], vectors.flip(1)[:, :count]


def top_eigenpairs_of_product(times: Callable[[Tensor], Tensor], like: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find `top_eigenpairs` by Lanczos iteration, for a matrix known by its products with (len(like), 1) vectors."""
    operator = scipy.sparse.linalg.LinearOperator(
        (len(like), len(like)), lambda v: times(like.new_tensor(v).view(-1, 1)).cpu().numpy(), dtype=np.float64
    )
    start = np.random.default_rng(0).normal(size=len(like))
    values, vectors = map(like.new_tensor, scipy.sparse.linalg.eigsh(operator, count, which="LA", v0=start))
    return values.flip(0), vectors.flip(1)


def empty_square(diagonal: Tensor) -> Tensor:
    """Allocate a matrix with such a diagonal. NumPy asks for huge pages, which are three times as fast to fill."""
    shape = len(diagonal), len(diagonal)
    return torch.from_numpy(np.empty(shape)) if diagonal.is_cpu else diagonal.new_empty(shape)


def cholesky_(matrix: Tensor) -> Tensor | None:
    """Return the Cholesky factor of a lower triangle, which it may overwrite, or None if that is not definite.

    A batch, or a matrix whose derivatives may be asked for, must be whole. It gives NaN where it is not definite.
    """
    if matrix.ndim > 2 or matrix.requires_grad or not is_concrete(matrix):
        cholesky, failed = torch.linalg.cholesky_ex(matrix)
        return cholesky + cholesky.new_zeros(failed.shape).masked_fill(failed > 0, torch.nan)[..., None, None]
    if not matrix.is_cpu:
        cholesky, failed = torch.linalg.cholesky_ex(matrix)
        return None if failed else cholesky
    _, failed = scipy.linalg.lapack.dpotrf(matrix.numpy().T, lower=False, clean=False, overwrite_a=True)
    return None if failed else matrix.tril_()


def cholesky_inverse_(cholesky: Tensor) -> Tensor:
    """Return the lower triangle of (L L')^-1, which may overwrite L. The upper triangle is zero."""
    if not cholesky.is_cpu:
        return torch.cholesky_inverse(cholesky).tril_()
    return torch.from_numpy(scipy.linalg.lapack.dpotri(cholesky.numpy().T, lower=False, overwrite_c=True)[0].T)


def solve_lower(cholesky: Tensor, columns: Tensor, transposed: bool = False) -> Tensor:
    """Return L^-1 columns, or with `transposed` L'^-1 columns."""
    is_plain = all(part.ndim == 2 and not part.requires_grad and is_concrete(part) for part in (cholesky, columns))
    if cholesky.is_cpu and len(cholesky) > 200 and is_plain:
        options = {"trans": int(transposed), "lower": True, "check_finite": False}
        return torch.from_numpy(scipy.linalg.solve_triangular(cholesky.numpy(), columns.numpy(), **options))
    return torch.linalg.solve_triangular(cholesky.mT if transposed else cholesky, columns, upper=transposed)


def square_root(matrix: Tensor) -> Tensor:
    """Return an R with R R' = matrix, also where that is singular."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=0).sqrt()[..., None, :]


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return all |a_i - b_j|^2 by one product: (n, d), (m, d) -> (n, m). Near 0, rounding can make one negative."""
    ones_a, ones_b = a.new_ones(len(a), 1), b.new_ones(len(b), 1)
    left = torch.cat([a, a.square().sum(1, keepdim=True), ones_a], 1)
    return left @ torch.cat([-2 * b, ones_b, b.square().sum(1, keepdim=True)], 1).T


def inverse_and_log_det(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Invert small positive definite matrices (..., k, k). A failure gives NaN, so a GPU need not wait for a check."""
    cholesky = torch.linalg.cholesky_ex(matrices).L
    return inverse_from_cholesky(cholesky), log_det_from_cholesky(cholesky)


def inverse_from_cholesky(cholesky: Tensor) -> Tensor:
    """Return (L L')^-1. On a GPU torch's own function waits for the host, to check for errors."""
    if cholesky.is_cpu:
        with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]  # the route below gives NaN for that
            return torch.cholesky_inverse(cholesky)
    identity = torch.eye(cholesky.shape[-1], dtype=cholesky.dtype, device=cholesky.device)
    return torch.cholesky_solve(identity.expand_as(cholesky), cholesky)


def swept(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Invert many small positive definite matrices (k, k, n) in place, and give their log determinants (n,) too.

    The sweep operator (Goodnight, 1979) works on all n at once, which on a CPU is severalfold faster than n calls of
    LAPACK. Its error grows with the condition number.
    """
    pivots = matrices.new_empty(matrices.shape[1:])
    for j, row in enumerate(matrices):
        pivots[j] = row[j]
        column = matrices[:, j].clone()
        matrices[:, j], row[j], column[j] = 0, 1, 0
        matrices.addcmul_(column[:, None], row.div_(pivots[j]).clone(), value=-1)
    return matrices, pivots.log_().sum(0)


def small_inverse(matrices: Tensor) -> Tensor:
    """Invert many small matrices (n, k, k), which need not be symmetric."""
    return 1 / matrices if matrices.shape[-1] == 1 else torch.linalg.inv_ex(matrices).inverse


def small_inverse_and_log_det(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return their log |determinants| too."""
    if matrices.shape[-1] == 1:
        return 1 / matrices, matrices[:, 0, 0].abs().log()
    if matrices.requires_grad:  # the factors' derivatives cost more than factoring twice
        return small_inverse(matrices), torch.linalg.slogdet(matrices).logabsdet
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrices)
    identity = torch.eye(matrices.shape[-1]).to(matrices).expand_as(matrices)
    return torch.linalg.lu_solve(factors, pivots, identity), factors.diagonal(dim1=1, dim2=2).abs().log().sum(1)


def log_det_from_cholesky(cholesky: Tensor) -> Tensor:
    return 2 * cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def each_times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Multiply each of m vectors (m, k) by its own symmetric matrix (m, k, k), or all by one (1, k, k)."""
    return vectors @ matrices[0] if len(matrices) == 1 else (matrices @ vectors[..., None])[..., 0]


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :, None] * b[..., None, :]
