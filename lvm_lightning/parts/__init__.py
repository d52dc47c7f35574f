"""What the families share: likelihoods, priors, networks and the standardizer."""
