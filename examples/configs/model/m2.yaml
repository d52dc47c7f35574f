_target_: semi_supervised.M2
latent_dim: 3
alpha: 300.0
