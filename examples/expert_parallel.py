"""Each rank holds a share of the experts, and continues a prompt of its own.

torchrun --standalone --nproc-per-node 2 expert_parallel.py MODEL "The sky is" "Two and two make"
"""

import datetime
import os
import sys

import torch.distributed as dist
import transformers

import moeq.transformers

name, *prompts = sys.argv[1:]
dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
threads = max(1, moeq.Context().threads // int(os.environ["LOCAL_WORLD_SIZE"]))
model = moeq.transformers.from_pretrained(name, process_group=dist.group.WORLD, threads=threads)

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
prompt = tokenizer(prompts[dist.get_rank() % len(prompts)], return_tensors="pt")
# With synced_gpus, a rank that has finished goes on serving its experts to the others.
tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False, synced_gpus=True)
sys.stdout.write(f"rank {dist.get_rank()}: {tokenizer.decode(tokens[0])}\n")
dist.destroy_process_group()
