"""Fine-tunes with Lightning, which starts a process for each GPU, or two without one.

python launch/with_lightning.py [MODEL [OUTPUT]]
"""

import sys

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from shardoffload import ShardedOffloadModel
from shardoffload.integrations.lightning import ShardedOffloadStrategy


class FineTuner(LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.model = name, None

    def configure_model(self) -> None:
        if self.model is None:  # A plain model works too, if it fits a rank: the strategy shards it.
            self.model = ShardedOffloadModel.from_pretrained(self.name, dtype=torch.float32).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output: str = "output/lightning") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(1, 9) for b in range(10, 14)]
    loader = DataLoader(rows, batch_size=2, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))
    trainer = Trainer(
        strategy=ShardedOffloadStrategy(),  # in place of "ddp"
        devices=torch.cuda.device_count() or 2,
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        default_root_dir=output,
    )
    trainer.fit(module := FineTuner(name), loader)
    module.model.export(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
