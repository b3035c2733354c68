"""A user's script for two processes of torchrun. It has a default group of its own, and opens MODEL twice."""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist

from legato import LLM, InputError

if __name__ == "__main__":
    dist.init_process_group("gloo")
    dist.all_reduce(own_sum := torch.ones(()))

    open_model = partial(LLM, sys.argv[1], device="cpu", tensor_parallel_size=2, max_num_seqs=1)
    first = open_model()
    logits, refusal = [first.logits([1, 2, 3])[-1].tolist()], ""
    try:
        open_model()
    except InputError as error:
        refusal = str(error)
    first.close()
    second = open_model()  # and it is left open
    logits.append(second.logits([1, 2, 3])[-1].tolist())
    print(json.dumps({"logits": logits, "refusal": refusal, "own_sum": own_sum.item()}))
