import numpy as np
import pandas as pd

from lvm_lightning.data.columns.identifiers import is_named_as_one


def test_the_counts_of_the_gene_id2_are_no_ids():
    units = np.arange(150) % 15
    assert is_named_as_one("ID2", pd.DataFrame({"ID2": units}))
    assert not is_named_as_one("ID2", pd.DataFrame({"ID2": np.append(units, np.zeros(100))}))
