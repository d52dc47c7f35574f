"""An autoencoder of series, whose prior is a Kalman model or a Gaussian process."""
