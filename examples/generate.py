"""Generate text with a transformers model whose experts run in moeq.

python generate.py ibm-granite/granite-3.1-1b-a400m-instruct "The sky is blue because" --format q8_0
"""

import argparse

import transformers

import moeq.transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompt")
parser.add_argument("--format", help="for experts that are stored as floats")
arguments = parser.parse_args()

model = moeq.transformers.from_pretrained(arguments.model, arguments.format)
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = model.generate(**tokenizer(arguments.prompt, return_tensors="pt"), max_new_tokens=32, do_sample=False)
print(tokenizer.decode(tokens[0]))
