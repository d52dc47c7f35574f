"""What the models that predict a target share."""
