"""The demo's training script: a small transformer learns to predict the next byte of Python's own help text."""

import os
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import potluck

STEPS, BATCH, LENGTH, WIDTH, LETTERS = 200, 24, 48, 64, 128


class TinyTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(LETTERS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, LETTERS))

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=text.device)
        hidden = self.letters(text) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def passages() -> TensorDataset:
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    starts = torch.randint(len(text) - LENGTH, (STEPS * BATCH, 1))
    windows = text[starts + torch.arange(LENGTH + 1)]
    return TensorDataset(windows[:, :-1], windows[:, 1:])


def main() -> None:
    # Away from any potluck.toml, whose checkpoint_dir belongs to another model.
    os.chdir(os.path.dirname(__file__))
    run = potluck.Run()
    torch.manual_seed(0)
    model = TinyTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(passages(), batch_size=BATCH))
    size = sum(parameter.numel() for parameter in model.parameters())
    run.print(f"Training {size:,} parameters on Python's help text: {run.world_size} ranks on {run.device}.")

    losses: list[float] = []
    for _ in run.epochs(1):
        for text, following in loader:
            loss = nn.functional.cross_entropy(model(text).flatten(0, 1), following.flatten())
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(run.mean(loss.item()))
    run.print(f"loss {losses[0]:.3f} -> {sum(losses[-10:]) / 10:.3f}")


if __name__ == "__main__":
    main()
