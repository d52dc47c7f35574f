"""Exact Gaussian processes, beside GPyTorch and scikit-learn.

python scripts/benchmarks/gp.py <folder with kin8nm.csv and concrete.csv, the target last>
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import torch
from scipy.linalg import lapack
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from lvm_lightning import GPRegressor
from lvm_lightning.core.numerics import threads
from lvm_lightning.data.schema import Schema
from lvm_lightning.gp.kernel_syntax import parse_kernel, parse_value
from lvm_lightning.gp.regression import Regression

LENGTHSCALE, NOISE = 2.0, 0.1


def standardized(path: Path) -> tuple[np.ndarray, np.ndarray]:
    table = pd.read_csv(path).to_numpy(float)
    table = (table - table.mean(0)) / table.std(0)
    return table[:, :-1], table[:, -1]


def ours(x: np.ndarray, y: np.ndarray, device: str) -> Callable[[], float]:
    """One step of a fit's search."""
    rows = torch.tensor(np.column_stack([x, y]))
    schema = Schema.of_tensor(rows)
    schema = Schema(schema.shape, schema.columns, target="y")
    kernel = parse_kernel(f"rbf(variance=about(1), lengthscale=about({LENGTHSCALE}))")
    process = Regression(schema, kernel, True, "zero", parse_value("noise", f"about({NOISE})")).to(device)
    process.observe(rows[:, :-1].to(device), rows[:, -1].to(device))

    def step() -> float:
        theta = process.hyperparameters.theta.clone().requires_grad_()
        with threads.only(threads.for_matrix(len(x))):
            value = process.log_marginal_likelihood(theta)
            torch.autograd.grad(value, theta)[0].cpu()
        return value.item()

    return step


def floor(x: np.ndarray) -> Callable[[], None]:
    """LAPACK's factorization and inversion of a kernel matrix that is already there, in place."""
    matrix = np.asfortranarray(kernels.RBF(LENGTHSCALE)(x) + NOISE * np.eye(len(x)))
    work = matrix.copy("F")

    def run() -> None:
        work[:] = matrix
        lapack.dpotri(lapack.dpotrf(work, clean=False, overwrite_a=True)[0], overwrite_c=True)

    return run


def gpytorch_step(x: np.ndarray, y: np.ndarray, device: str) -> Callable[[], float]:
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(torch.tensor(x), torch.tensor(y), gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[1]))

        def forward(self, points: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(points.new_zeros(len(points)), self.kernel(points))

    model = Model().to(device, torch.float64)
    model.kernel.outputscale, model.kernel.base_kernel.lengthscale, model.likelihood.noise = 1.0, LENGTHSCALE, NOISE
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def step() -> float:
        with gpytorch.settings.max_cholesky_size(10**6):
            value = len(x) * evidence(model(*model.train_inputs), model.train_targets)
            torch.autograd.grad(value, list(model.parameters()))[0].cpu()
        return value.item()

    return step


def sklearn_step(x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    kernel = kernels.ConstantKernel() * kernels.RBF([LENGTHSCALE] * x.shape[1]) + kernels.WhiteKernel(NOISE)
    model = GaussianProcessRegressor(kernel, optimizer=None).fit(x, y)
    return lambda: model.log_marginal_likelihood(kernel.theta, eval_gradient=True)[0]


def whole_fit(x: np.ndarray, y: np.ndarray) -> None:
    """The likelihood's maximum, by our three starts and by one start of theirs."""
    model = GPRegressor(hyperparameters="maximum_likelihood")
    kernel = kernels.ConstantKernel() * kernels.Matern([1.0] * x.shape[1], nu=2.5) + kernels.WhiteKernel()
    fits = {
        "lvm_lightning": lambda: model.fit(x, y).log_marginal_likelihood_,
        "scikit-learn": lambda: GaussianProcessRegressor(kernel).fit(x, y).log_marginal_likelihood_value_,
    }
    harness.print_table(
        f"A whole fit on concrete, {len(x):,} rows", harness.in_turns(fits, 3), "log marginal likelihood"
    )


def matrices(rows: int, inputs: int) -> float:
    """The peak memory of a short fit and of predictions, in n x n matrices."""
    warnings.simplefilter("ignore")
    x = np.random.default_rng(0).normal(size=(rows, inputs))
    y = np.sin(x).sum(1)
    GPRegressor(restarts=0, max_iter=1).fit(x[:600], y[:600])
    harness.reset_peak_memory()
    before = harness.memory_mb("VmRSS")
    model = GPRegressor(restarts=0, max_iter=1).fit(x, y)
    model.predict(x[:1000], return_std=True), model.leave_one_out()
    return (harness.memory_mb() - before) * 1e6 / (8 * rows**2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--all-rows", action="store_true", help="also fit the whole of kin8nm, which takes minutes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_machine()
    x, y = standardized(arguments.root / "kin8nm.csv")
    part = x[:3000], y[:3000]
    steps = {
        "lvm_lightning": ours(*part, "cpu"),
        "floor": floor(part[0]),
        "GPyTorch": gpytorch_step(*part, "cpu"),
        "scikit-learn": sklearn_step(*part),
    }
    harness.print_table("The marginal likelihood with its gradient, 3,000 rows", harness.in_turns(steps, 7), "value")
    whole_fit(*standardized(arguments.root / "concrete.csv"))
    for inputs in (8, 100):
        peak = harness.in_fresh_process(matrices, 3000, inputs)
        print(f"Peak memory, 3,000 rows of {inputs} inputs: {peak:.2f} matrices")
    if arguments.all_rows:
        fit = {"lvm_lightning": lambda: GPRegressor().fit(x, y).log_marginal_likelihood_}
        harness.print_table(
            f"A whole fit on kin8nm, {len(x):,} rows", harness.in_turns(fit, 1), "log marginal likelihood"
        )


if __name__ == "__main__":
    main()
