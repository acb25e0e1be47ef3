"""Balances two losses on a sharded model, and shows each layer's gradient norms and conflicts.

    torchrun --nproc-per-node 2 launch/mix_losses.py --plot gradients.png

One head fits a curve. The other classifies, and its loss is a thousand times larger, so that without
mixing it would decide every update of the layers that they share. See docs/toolkit.md.
"""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn

from shardoffload import AdamW, GradientMixer, GradientMonitor, ShardedOffloadModel


class TwoHeads(nn.Module):
    def __init__(self, width: int = 64, layers: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width if at else 2, width) for at in range(layers))
        self.fit, self.classify = nn.Linear(width, 1), nn.Linear(width, 2)

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        hidden = points
        for layer in self.layers:
            hidden = nn.functional.gelu(layer(hidden))
        curve, quadrant = points.sum(1, keepdim=True).sin(), (points.prod(1) > 0).long()
        return {
            "fit": nn.functional.mse_loss(self.fit(hidden), curve),
            "classify": 1000 * nn.functional.cross_entropy(self.classify(hidden), quadrant),
        }


def shared_layers(monitor: GradientMonitor) -> list[tuple[str, float, float, float]]:
    """Each shared weight's two raw norms and their cosine. Every rank must call it."""
    fit, classify, cosines = monitor.stats("fit"), monitor.stats("classify"), monitor.cosine("fit", "classify")
    weights = [name for name in cosines if name.endswith("weight")]
    return [(name, fit[name]["norm"], classify[name]["norm"], cosines[name]) for name in weights]


def plot(rows: list[tuple[str, float, float, float]], path: Path) -> None:
    from matplotlib.figure import Figure  # It comes with shardoffload[plot].

    names, fit, classify, cosines = zip(*rows, strict=True)
    figure = Figure(figsize=(7, 5), layout="constrained")
    norms, conflicts = figure.subplots(2, sharex=True)
    norms.semilogy(names, fit, "o-", names, classify, "s-")
    norms.legend(["fit", "classify"])
    norms.set_ylabel("gradient norm before mixing")
    conflicts.bar(names, cosines, color="grey")
    conflicts.set(ylabel="cosine (conflict below 0)", ylim=(-1, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--fit", type=float, default=1.0, help="the norm that this loss's gradients get")
    parser.add_argument("--classify", type=float, default=1.0, help="the same for this loss")
    parser.add_argument("--plot", type=Path, help="an image file to draw the table in")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    model = ShardedOffloadModel(TwoHeads())
    optimizer = AdamW(model.parameters(), lr=3e-3)
    monitor = GradientMonitor(model.named_parameters())
    mixer = GradientMixer(model.named_parameters(), {"fit": options.fit, "classify": options.classify})
    torch.manual_seed(1 + (rank := model.ranks.rank))

    for step in range(1, options.steps + 1):
        losses = model(torch.randn(128, 2))
        for name, loss in losses.items():
            with monitor(name), mixer(name):  # Entered first, the monitor sees the raw gradients.
                loss.backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % 20 == 0 or step in (1, options.steps)):
            print(f"step {step}", *(f"{name} {loss.item():.4f}" for name, loss in losses.items()), sep="  ")

    rows = shared_layers(monitor)
    if rank == 0:
        marked = [(*row, "conflict" if row[-1] < 0 else "") for row in rows]
        print(tabulate(marked, headers=("parameter", "fit norm", "classify norm", "cosine", ""), floatfmt=".3g"))
        if options.plot:
            plot(rows, options.plot)


if __name__ == "__main__":
    main()
