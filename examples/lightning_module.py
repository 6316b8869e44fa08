"""Tell two spirals apart with Lightning. Only the strategy is Potluck's."""

import lightning
import torch
from spirals import spirals
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from potluck.lightning import PotluckStrategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("loss", self.training_step(batch))
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


lightning.seed_everything(0)
model, data = Classifier(), TensorDataset(*map(torch.from_numpy, spirals()))
trainer = lightning.Trainer(strategy=PotluckStrategy(), max_epochs=12, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(data, batch_size=64, shuffle=True))
(metrics,) = trainer.test(model, DataLoader(data, batch_size=64), verbose=False)
if trainer.is_global_zero:
    print(f"loss={metrics['loss']:.6f} accuracy={metrics['accuracy']:.4f}")
