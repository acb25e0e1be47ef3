"""Opens a fine-tuned chat model with plain transformers and asks it something: ask.py FOLDER QUESTION"""

from argparse import ArgumentParser
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

parser = ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("question")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.folder)
model = AutoModelForCausalLM.from_pretrained(options.folder)
prompt: Any = tokenizer.apply_chat_template(
    [{"role": "user", "content": options.question}], add_generation_prompt=True, return_tensors="pt"
)
tokens = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0]
print(options.question)
print(tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True))
