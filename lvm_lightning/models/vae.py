"""The variational autoencoder."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from lvm_lightning._options import checked
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError
from lvm_lightning.functional.memory import require_memory
from lvm_lightning.models.autoencoder import AutoencoderModule
from lvm_lightning.nn import networks
from lvm_lightning.nn.columns import Columns
from lvm_lightning.nn.likelihoods import Bernoulli, Discretized, Gaussian, Likelihood
from lvm_lightning.nn.priors import PRIORS
from lvm_lightning.training.gradient import Patience

_PIXELS_TO_BINARIZE = 256  # a smaller picture is hard to recognize in black and white


class VAEModule(AutoencoderModule):
    """A variational autoencoder: z ~ p(z) and x ~ p(x | decoder(z)), with q(z | x) = N(mu(x), diag sigma^2(x)).

    Adam maximizes ELBO = E_q log p(x | z) - KL(q || p). The networks are sized from the data when the fit starts.

    Parameters
    ----------
    latent_dim : int or None
        The number of latent dimensions. None takes one for each column or each 12 pixels, and at most 20.
    likelihood : {"auto", "bernoulli", "gaussian", "discretized"}
        The distribution p(x | z). "auto" chooses by the kind of image, and gives each column of a table its own.
    variance : {"shared", "decoder"}
        Whether a Gaussian likelihood's variance is learned once (for each column of a table), or by the decoder.
    network : {"auto", "mlp", "conv"}
        The kind of the networks. "auto" is convolutional for images of more than 1,024 values.
    hidden : list of int or None
        The widths or channels of the hidden layers. None sizes them from the data.
    activation : {"silu", "relu", "tanh"}
        The nonlinearity of the hidden layers.
    encoder : torch.nn.Module or None
        Your own encoder, which returns the means and log variances of q(z | x). docs/vae.md gives the shapes.
    decoder : torch.nn.Module or None
        Your own decoder, which returns the likelihood's parameters.
    prior : {"standard", "mixture", "vamp"}
        The prior p(z): N(0, I), a learned mixture of Gaussians, or the VampPrior.
    prior_components : int
        The number of components of a learned prior.
    beta : float
        The weight of the KL term.
    warmup_epochs : int
        The number of epochs over which that weight rises to `beta`.
    free_bits : float
        The KL divergence, in nats, that each latent dimension may have without a penalty.
    importance_samples : int
        The number of draws of z in training. Above 1, the objective is the importance-weighted bound.
    eval_samples : int
        The number of draws that estimate a row's log-likelihood.

    Attributes
    ----------
    latent_dim : int
        The number of latent dimensions in the fitted model.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = VAEModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.embed(rows)[0].shape
    torch.Size([100, 2])
    """

    exhibits = ("vae",)
    name = "vae"
    title = "Variational autoencoder"
    needs = Needs(val_fraction=0.1, categories=True)
    log_likelihood_kind = "importance estimate"
    _scored_training_rows = 2000
    _free_on_resume = (*AutoencoderModule._free_on_resume, "eval_samples")
    _free_on_load = ("lr", "beta", "warmup_epochs", "free_bits", "importance_samples")

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        likelihood: Literal["auto", "bernoulli", "gaussian", "discretized"] = "auto",
        variance: Literal["shared", "decoder"] = "shared",
        network: Literal["auto", "mlp", "conv"] = "auto",
        hidden: list[PositiveInt] | None = None,
        activation: Literal["silu", "relu", "tanh"] = "silu",
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: Literal["standard", "mixture", "vamp"] = "standard",
        prior_components: PositiveInt = 50,
        beta: NonNegativeFloat = 1.0,
        warmup_epochs: NonNegativeInt = 0,
        free_bits: NonNegativeFloat = 0.0,
        importance_samples: PositiveInt = 1,
        eval_samples: PositiveInt = 200,
        lr: PositiveFloat = 3e-3,
        patience: Patience = "auto",
        cuda_graph: bool = True,
    ) -> None:
        super().__init__(lr, patience, cuda_graph)
        self.save_hyperparameters(ignore=["encoder", "decoder"], logger=False)
        self.beta, self.warmup_epochs, self.free_bits = beta, warmup_epochs, free_bits
        self.importance_samples, self.eval_samples = importance_samples, eval_samples
        self.kl_weight.fill_(beta)
        for part, network_of_user in (("encoder", encoder), ("decoder", decoder)):
            if network_of_user is not None:
                self.add_module(part, network_of_user)
                self._own_parts.append(part)

    def _build(self) -> None:
        options = self.hparams
        # Neighbouring pixels say much the same, and spare dimensions blur the samples.
        sized = max(2, self.schema.width // 12) if self.schema.is_image else self.schema.width
        self.latent_dim = options["latent_dim"] or min(20, sized)
        self.likelihood = self._choose_likelihood()
        self._require_memory()
        encoder, decoder = self._make_networks()
        self.encoder = self.encoder if "encoder" in self._own_parts else encoder
        self.decoder = self.decoder if "decoder" in self._own_parts else decoder
        self.prior = PRIORS[options["prior"]](self.latent_dim, options["prior_components"], self.likelihood.input_shape)

    def _require_memory(self) -> None:
        """Count the weights with their gradients, Adam's moments and the best copy, and the draws of z."""
        with torch.device("meta"):
            weights = sum(weight.numel() for network in self._make_networks() for weight in network.parameters())
        options, widest = self.hparams, max(self.latent_dim, self.likelihood.n_outputs, *(self.hparams["hidden"] or ()))
        components = 0 if options["prior"] == "standard" else options["prior_components"]
        in_training = 128 * self.importance_samples * (8 * widest + components * self.latent_dim)
        in_scoring = 64 * self.eval_samples * (self.latent_dim + 3)
        sizes = ("latent_dim", "hidden", "prior_components", "importance_samples", "eval_samples")
        given = ", ".join(f"{name}={options[name]}" for name in sizes if options[name] is not None)
        needed = 4 * (5 * (weights + 2 * components * widest) + in_training + in_scoring)
        require_memory(needed, self.device, f"A VAE with {given}", "lower the largest of these")

    def _choose_likelihood(self) -> Likelihood:
        schema, choice, shared = self.schema, self.hparams["likelihood"], self.hparams["variance"] == "shared"
        if choice == "auto" and schema.is_image and schema.shape[0] > 1:
            choice = "discretized"
        elif choice == "auto" and schema.is_image and schema.width >= _PIXELS_TO_BINARIZE:
            choice = "bernoulli"
        if choice in ("auto", "gaussian"):
            # A user's own networks are written for the data's own units.
            return Gaussian(schema, shared, not self._own_parts) if schema.is_image else Columns(schema, shared)
        if other := [column.name for column in schema.columns if column.kind != "real" and column.categories != (0, 1)]:
            raise InputError(f"likelihood={choice} cannot model the column {other[0]!r}; use likelihood=auto.")
        return {"bernoulli": Bernoulli, "discretized": Discretized}[choice](schema)

    def _make_networks(self) -> tuple[nn.Module, nn.Module]:
        kind, hidden, activation = (self.hparams[key] for key in ("network", "hidden", "activation"))
        shape, latent = self.likelihood.input_shape, self.latent_dim
        if kind == "conv" and not self.schema.is_image:
            raise InputError("network=conv needs images, and the data is a table; use network=mlp.")
        if kind == "conv" or (kind == "auto" and self.schema.is_image and self.schema.width > 1024):
            channels = hidden or networks.default_channels(*shape[1:])
            output_shape = (shape[0] * self.likelihood.outputs_per_value, *shape[1:])
            encoder = networks.conv_encoder(shape, channels, 2 * latent, activation)
            return encoder, networks.ConvDecoder(latent, channels, output_shape, activation)
        widths = networks.default_widths(self.schema.width) if hidden is None else hidden
        encoder = networks.mlp_encoder(shape, widths, 2 * latent, activation)
        return encoder, networks.mlp([latent, *reversed(widths), self.likelihood.n_outputs], activation)

    def _idle_options(self) -> dict[str, str]:
        idle = {"prior_components": "to prior=mixture or vamp"} if self.hparams["prior"] == "standard" else {}
        if not isinstance(self.likelihood, Gaussian | Columns):
            idle["variance"] = "to a Gaussian likelihood"
        if len(self._own_parts) == 2:
            idle |= dict.fromkeys(("network", "hidden", "activation"), "without your own encoder and decoder")
        return idle

    def _auto_patience(self) -> int:
        """Return the early-stopping patience. Images need less, as their validation score is less noisy."""
        return min(15, super()._auto_patience()) if self.schema.is_image else super()._auto_patience()

    def on_train_epoch_start(self) -> None:
        self.kl_weight.fill_(self.beta * min(1.0, (self.current_epoch + 1) / (self.warmup_epochs + 1)))

    def _objective_is_final(self) -> bool:
        return self.current_epoch >= self.warmup_epochs
