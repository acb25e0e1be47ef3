"""Fine-tunes with transformers' Trainer.

torchrun --nproc-per-node 2 launch/with_trainer.py [MODEL [OUTPUT]]
"""

import sys

import torch
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from shardoffload import ShardedOffloadModel
from shardoffload.integrations.transformers import ShardedOffloadTrainer


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output: str = "output/trainer") -> None:
    arguments = TrainingArguments(
        output,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        logging_steps=1,
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    trainer = ShardedOffloadTrainer(  # in place of Trainer
        ShardedOffloadModel.from_pretrained(name, dtype=torch.float32),  # A plain model works too, if it fits a rank.
        arguments,
        train_dataset=[tokenizer(f"{a} plus {b} is {a + b}.") for a in range(1, 9) for b in range(10, 14)],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
