"""Exact leave-one-group-out scores of the least-squares SVM, from one factorisation.

scikit-learn's RidgeClassifierCV has the same shortcut, but only leaves out single rows, and a
near-duplicate that stays in gives the answer away.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

Floats = NDArray[np.floating]


def leave_group_out(
    features: Floats,
    targets: Floats,
    weights: Floats,
    groups: NDArray[np.integer],
    penalties: Sequence[float],
) -> Iterator[Floats]:
    """For each penalty, every row's scores from a fit without its group: rows × targets.

    The fit minimises sum(weights × residual²) + penalty × |coefficients|², with a free intercept.
    With H its hat matrix, a group's held-out residuals are (I − H)[group, group]⁻¹ times its
    fitted ones. Rows are scaled by the roots of their weights, which makes H symmetric.
    """
    root = np.sqrt(weights).astype(features.dtype)[:, np.newaxis]
    constant = root / np.linalg.norm(root)  # the intercept's direction
    scaled = features - (weights / weights.sum()).astype(features.dtype) @ features
    scaled *= root
    wanted = (targets * root).astype(features.dtype)
    wanted -= constant @ (constant.T @ wanted)
    wide = len(scaled) <= scaled.shape[1]
    gram = scaled @ scaled.T if wide else scaled.T @ scaled
    sizes = np.bincount(groups)
    alone = sizes[groups] == 1
    by_group = np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes)[:-1])
    members = [rows for rows in by_group if len(rows) > 1]

    for penalty in penalties:
        factor = _inverse_factor(gram, penalty)
        if wide:  # I − H = F Fᵀ − c cᵀ
            factor = factor.T * np.sqrt(penalty, dtype=factor.dtype)
            residuals, identity, sign = factor @ (factor.T @ wanted), 0, 1
        else:  # I − H = I − F Fᵀ − c cᵀ
            (triangular_product,) = linalg.get_blas_funcs(["trmm"], [factor])  # half the work
            factor = triangular_product(1, factor, scaled.T, lower=True).T
            residuals, identity, sign = wanted - factor @ (factor.T @ wanted), 1, -1
        diagonal = identity + sign * np.einsum("ij,ij->i", factor, factor) - constant[:, 0] ** 2
        residuals[alone] /= diagonal[alone, np.newaxis]
        for rows in members:
            part, intercept = factor[rows], constant[rows]
            block = identity * np.eye(len(rows)) + sign * part @ part.T - intercept @ intercept.T
            residuals[rows] = np.linalg.solve(block, residuals[rows])
        yield targets - residuals / root


def _inverse_factor(gram: Floats, penalty: float) -> Floats:
    """L⁻¹, where L Lᵀ = gram + penalty × I."""
    shifted = gram.copy()
    shifted[np.diag_indices_from(shifted)] += penalty
    lower = linalg.cholesky(shifted.T, lower=True, overwrite_a=True, check_finite=False)
    (invert,) = linalg.get_lapack_funcs(["trtri"], [lower])
    return np.asarray(invert(lower, lower=True, overwrite_c=True)[0])
