"""Fine-tunes with TRL's SFT, then aligns the result with DPO against a sharded reference model.

torchrun --nproc-per-node 2 launch/with_trl.py [MODEL [OUTPUT]]
"""

import sys

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from shardoffload import ShardedOffloadModel
from shardoffload.integrations.transformers import ShardedOffloadMixin


class ShardedSFTTrainer(ShardedOffloadMixin, SFTTrainer): ...


class ShardedDPOTrainer(ShardedOffloadMixin, DPOTrainer): ...


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output: str = "output/trl") -> None:
    on_gpu = torch.cuda.is_available()
    settings = {"use_cpu": not on_gpu, "bf16": on_gpu, "per_device_train_batch_size": 4, "num_train_epochs": 1}
    sums = [(f"{a} plus {b} is", a + b) for a in range(1, 9) for b in range(10, 14)]

    answers = [{"prompt": prompt, "completion": f" {total}."} for prompt, total in sums]
    trainer = ShardedSFTTrainer(name, SFTConfig(f"{output}/sft", **settings), train_dataset=Dataset.from_list(answers))
    trainer.train()
    trainer.save_model()

    # TRL would load each model whole on every rank. These two stream into their shards.
    pairs = [{"prompt": prompt, "chosen": f" {total}.", "rejected": f" {total + 1}."} for prompt, total in sums]
    trainer = ShardedDPOTrainer(
        ShardedOffloadModel.from_pretrained(f"{output}/sft"),
        ShardedOffloadModel.from_pretrained(f"{output}/sft", prepare=lambda model: model.requires_grad_(False)),
        DPOConfig(f"{output}/dpo", **settings),
        train_dataset=Dataset.from_list(pairs),
        processing_class=trainer.processing_class,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
