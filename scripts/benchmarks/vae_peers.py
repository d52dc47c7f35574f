"""The same VAEs in Pythae, and as a Lightning module is usually written."""

import logging
import math
import tempfile
from itertools import pairwise

import lightning
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

HIDDEN, LATENT, BATCH, LR = 400, 20, 128, 1e-3


def encoder_layers() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2 * LATENT))


def decoder_layers() -> nn.Module:
    return nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 784))


def conv_layers(channels: list[int]) -> tuple[nn.Module, nn.Module]:
    """The built-in convolutional networks for 32 x 32 colour images, in torch's own layers."""
    down, up, coarsest = nn.Sequential(), nn.Sequential(), (channels[-1], *[32 // 2 ** len(channels)] * 2)
    for fine, coarse in pairwise([3, *channels]):
        down += nn.Sequential(nn.Conv2d(fine, coarse, 3, 2, 1), nn.SiLU())
        up = nn.Sequential(nn.SiLU(), nn.ConvTranspose2d(coarse, fine, 4, 2, 1)) + up
    encoder = nn.Sequential(down, nn.Flatten(), nn.Linear(math.prod(coarsest), 2 * LATENT))
    return encoder, nn.Sequential(nn.Linear(LATENT, math.prod(coarsest)), nn.Unflatten(1, coarsest), up)


class PythaeRun:
    """Pythae has no dynamic binarization, so it is spared that work: it gets grey images binarized beforehand."""

    def __init__(self, images: Tensor, encoder: nn.Module, decoder: nn.Module, loss: str, device: str = "cpu") -> None:
        from pythae.data.datasets import BaseDataset
        from pythae.models import VAE, VAEConfig
        from pythae.models.base.base_utils import ModelOutput
        from pythae.models.nn import BaseDecoder, BaseEncoder
        from pythae.trainers import BaseTrainer, BaseTrainerConfig

        class Encoder(BaseEncoder):
            def __init__(self) -> None:
                super().__init__()
                self.layers = encoder

            def forward(self, x: Tensor) -> ModelOutput:
                mean, log_var = self.layers(x).chunk(2, 1)
                return ModelOutput(embedding=mean, log_covariance=log_var)

        class Decoder(BaseDecoder):
            def __init__(self) -> None:
                super().__init__()
                self.layers = decoder

            def forward(self, z: Tensor) -> ModelOutput:
                return ModelOutput(reconstruction=self.layers(z).sigmoid() if loss == "bce" else self.layers(z))

        logging.disable(logging.INFO)
        self.folder = tempfile.TemporaryDirectory()
        shape = VAEConfig(input_dim=tuple(images.shape[1:]), latent_dim=LATENT, reconstruction_loss=loss)
        self.model = VAE(shape, Encoder(), Decoder())
        options = BaseTrainerConfig(
            output_dir=self.folder.name, per_device_train_batch_size=BATCH, learning_rate=LR, no_cuda=device == "cpu"
        )
        rows = BaseDataset(images, torch.zeros(len(images)))
        self.trainer = BaseTrainer(self.model, rows, training_config=options)
        self.trainer.prepare_training()
        self.trainer.callback_handler.callbacks.clear()  # no side pays for a progress bar

    def epoch(self) -> float:
        return -self.trainer.train_step(1)

    @torch.no_grad()
    def log_likelihood(self, binary_images: Tensor, samples: int) -> float:
        return float(self.model.eval().get_nll(binary_images, samples, batch_size=samples))


class UsualVAE(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder_layers(), decoder_layers()

    def training_step(self, batch: Tensor) -> Tensor:
        x = torch.bernoulli(batch).flatten(1)
        mean, log_var = self.encoder(x).chunk(2, 1)
        logits = self.decoder(mean + torch.exp(0.5 * log_var) * torch.randn_like(mean))
        kl = -0.5 * (1 + log_var - mean**2 - log_var.exp()).sum()
        loss = (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl) / len(x)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=LR)


class _TorchvisionImages(Dataset):
    """What torchvision's FashionMNIST does for each item, on images that are already read."""

    def __init__(self, images: Tensor) -> None:
        self.images, self.transform = images[:, 0], transforms.ToTensor()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.fromarray(self.images[index].numpy()))


def torchvision_loader(images: Tensor) -> DataLoader:
    return DataLoader(_TorchvisionImages(images), batch_size=BATCH, shuffle=True)
