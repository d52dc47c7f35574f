"""Linear algebra, densities and optimizers, as functions of tensors."""
