"""The VAE's own figures."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.functional.sampling import thin
from lvm_lightning.models import VAEModule
from lvm_lightning.reports.exhibit import EXHIBITS, Exhibit
from lvm_lightning.training.tasks import latent_names


@EXHIBITS.named("vae")
def vae_exhibits(module: VAEModule, splits: Splits) -> Iterator[Exhibit]:
    kl = module.kl_by_dimension(thin(splits.train.rows, module._scored_training_rows)).cpu().numpy()
    if len(kl) != module.latent_dim:  # the user's prior or posterior does not split into dimensions
        return
    table = pd.DataFrame({"dimension": latent_names(len(kl)), "kl": kl})
    figure = Figure((7.5, 2.4))
    axes = figure.subplots()
    axes.bar(table["dimension"], kl)
    axes.set_ylabel("KL divergence, nats")
    axes.set_xticks(range(0, len(kl), 1 + len(kl) // 21))
    caption = "How much each dimension tells about a row. The model does not use those near zero."
    yield Exhibit("kl_by_dimension", "Use of the latent dimensions", caption, figure, table, table_on_page=False)
