"""Fine-tunes with Accelerate.

torchrun --nproc-per-node 2 launch/with_accelerate.py [MODEL [OUTPUT]]
"""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from shardoffload.integrations.accelerate import ShardedOffloadAccelerator


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output: str = "output/accelerate") -> None:
    # In place of Accelerator. Nothing else in this script is particular to shardoffload.
    accelerator = ShardedOffloadAccelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(1, 9) for b in range(10, 14)]
    loader = DataLoader(rows, batch_size=2, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                accelerator.print(f"loss {loss.item():.3f}")
            optimizer.step()
            optimizer.zero_grad()

    accelerator.save_state(f"{output}/state")
    accelerator.save_model(model, output)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
