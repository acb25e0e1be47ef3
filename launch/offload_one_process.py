"""Trains a causal language model in one process, with its weights and activations on the host.

    python launch/offload_one_process.py --model HuggingFaceTB/SmolLM2-135M-Instruct --text README.md

See docs/toolkit.md.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardoffload import ModelOffloadHookContext


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a name on the Hub, or a folder")
    parser.add_argument("--text", required=True, type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--output", type=Path, help="a folder for the trained model")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=128, help="per step")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--strategy", choices=["block", "module"], default="block")
    parser.add_argument("--blocks", type=int, default=8, help="about two are on the GPU at a time")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")
    if options.output and options.output.is_file():
        parser.error(f"--output {options.output} is a file, not a folder")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text("utf-8-sig"), return_tensors="pt").input_ids
    if not 2 <= options.tokens <= tokens.numel():
        parser.error(f"--tokens must be from 2 to {tokens.numel()}, the length of --text")
    batches = tokens.unfold(1, options.tokens, options.tokens).transpose(0, 1)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    with ModelOffloadHookContext(model, num_block=options.blocks, strategy=options.strategy):
        for step in range(options.steps):
            batch = batches[step % len(batches)]
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step + 1}  loss {loss.item():.4f}", flush=True)

    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
