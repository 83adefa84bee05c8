"""TabM with its package's defaults and piecewise-linear embeddings, in a plain training loop."""

import copy
from typing import Self

import numpy as np
import pandas as pd
import rtdl_num_embeddings
import tabm
import torch
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.nn import functional

from torchhdr.core.scaling import QuantileScaler
from torchhdr.lightning.batches import choose_batch_size

_PATIENCE = 10


def make_tabm(numbers: Tensor, n_outputs: int, cardinalities: list[int]) -> tabm.TabM:
    """Build it for these scaled numeric columns."""
    bins = rtdl_num_embeddings.compute_bins(numbers, 48)
    return tabm.TabM.make(
        n_num_features=numbers.shape[1],
        cat_cardinalities=cardinalities,
        num_embeddings=rtdl_num_embeddings.PiecewiseLinearEmbeddings(
            bins, 16, activation=False, version="B"
        ),
        d_out=n_outputs,
    )


class TabMPeer:
    """It has TreeMLP's scaling, batches and weight averaging, and stops on a fifth of the rows."""

    def __init__(self, task: str, device: str, max_epochs: int = 300) -> None:
        self.regression, self.device, self.max_epochs = task == "regression", device, max_epochs

    def _typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.astype(self.flags) if self.flags else frame

    def _numbers(self, frame: pd.DataFrame) -> Tensor:
        return torch.tensor(frame.select_dtypes("number").to_numpy(np.float32))

    def _encode(self, frame: pd.DataFrame) -> list[Tensor]:
        numbers = self.scaler(self._numbers(frame))
        codes = [cells.cat.codes + 1 for _, cells in frame.select_dtypes("category").items()]
        codes += list(numbers[:, self.with_holes].isnan().T.numpy())
        parts = [
            numbers.nan_to_num(0.0),
            *([torch.tensor(np.stack(codes, 1)).long()] if codes else []),
        ]
        return [part.to(self.device) for part in parts]

    def _outputs(self, network: tabm.TabM, inputs: list[Tensor]) -> Tensor:
        with torch.no_grad():
            chunks = zip(*(part.split(256) for part in inputs), strict=True)
            scores = torch.cat([network(*chunk) for chunk in chunks])
        return scores.mean(1)[:, 0] if self.regression else scores.softmax(2).mean(1)

    def fit(self, frame: pd.DataFrame, y: np.ndarray) -> Self:
        """Train until the validation loss has not fallen for ten epochs."""
        torch.manual_seed(0)
        # Bins suit no column of one value or two, so those are categories.
        levels = {name: c.dropna().unique() for name, c in frame.select_dtypes("number").items()}
        self.flags = {name: pd.CategoricalDtype(v) for name, v in levels.items() if len(v) <= 2}
        frame = self._typed(frame)
        frame, other_frame, y, other_y = train_test_split(frame, y, test_size=0.2, random_state=0)
        self.scaler = QuantileScaler.from_data(self._numbers(frame))
        self.with_holes = self._numbers(frame).isnan().any(0)
        self.mean, self.scale = (y.mean(), y.std()) if self.regression else (0, 1)
        y, other_y = (
            torch.tensor((t - self.mean) / self.scale).float().to(self.device) for t in (y, other_y)
        )
        inputs, others = self._encode(frame), self._encode(other_frame)
        sizes = [len(c.cat.categories) + 1 for _, c in frame.select_dtypes("category").items()]
        n_outputs = 1 if self.regression else int(max(y.max(), other_y.max())) + 1
        network = make_tabm(inputs[0].cpu(), n_outputs, sizes + [2] * int(self.with_holes.sum()))
        average = copy.deepcopy(network.to(self.device)).eval()
        weights, averages = ([p.detach() for p in n.parameters()] for n in (network, average))
        optimizer = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=3e-4, fused=True)
        self.history_, step = [], 0
        while len(self.history_) < self.max_epochs:
            for rows in torch.randperm(len(y), device=y.device).split(
                choose_batch_size(None, len(y))
            ):
                scores = network(*(part[rows] for part in inputs))
                targets = y[rows, None].expand(scores.shape[:2])
                optimizer.zero_grad()
                if self.regression:
                    functional.mse_loss(scores[..., 0], targets).backward()
                else:
                    functional.cross_entropy(
                        scores.flatten(0, 1), targets.flatten().long()
                    ).backward()
                optimizer.step()
                step += 1
                torch._foreach_lerp_(averages, weights, 1 - min(0.99, step / (step + 9)))
            outputs = self._outputs(average, others)
            if self.regression:
                self.history_.append(float(functional.mse_loss(outputs, other_y)))
            else:
                self.history_.append(float(functional.nll_loss(outputs.log(), other_y.long())))
            n_stale = len(self.history_) - 1 - int(np.argmin(self.history_))
            if n_stale == 0:
                self.network = copy.deepcopy(average)
            if n_stale == _PATIENCE:
                break
        return self

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        """Give values, or probabilities."""
        outputs = self._outputs(self.network, self._encode(self._typed(frame)))
        return outputs.cpu().numpy() * self.scale + self.mean

    predict_proba = predict
