import pandas as pd
import pytest


@pytest.fixture
def predicted(configure, tmp_path):
    """What `predict.py` writes for a run's folder."""
    from lvm_lightning.cli.prediction import predict

    def predicted(folder, task, source, *overrides):
        paths = {"checkpoint": str(folder / "model.ckpt"), "input": str(source), "output": str(tmp_path / "out.csv")}
        predict(**configure("predict", "checkpoint=c", "output=o", f"task={task}", *overrides) | paths)
        return pd.read_csv(tmp_path / "out.csv")

    return predicted
