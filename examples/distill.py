"""Teach a small transformer from GPT-2, on one device or under torchrun with both heads sharded."""

import argparse
import gc
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2Model

import vp_xent

BATCH, CONTEXT, WIDTH = 4, 64, 128


def train(arguments: argparse.Namespace, device: torch.device) -> list[float]:
    """Return each step's KL divergence from the teacher. Only the two heads are sharded."""
    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher).to(device).eval()
    text = "\n".join(topics[key] for key in sorted(topics))
    ids = AutoTokenizer.from_pretrained(arguments.teacher)(text, verbose=False).input_ids
    windows = torch.tensor(ids, device=device).unfold(0, CONTEXT, CONTEXT)

    torch.manual_seed(0)  # Every rank gets the same body, and the same batches.
    classes = teacher.config.vocab_size
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(vocab_size=classes, n_embd=WIDTH, n_layer=2, n_head=4, **no_dropout)
    body = GPT2Model(config).to(device)
    head = vp_xent.VocabParallelHead(WIDTH, classes, group=dist.group.WORLD, device=device)
    teacher_rows = teacher.get_output_embeddings().weight[head.shard.start : head.shard.stop]
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], lr=2e-3)

    losses = []
    for step in range(arguments.steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        with torch.no_grad():
            teacher_hidden = teacher.base_model(batch).last_hidden_state
        hidden = body(batch).last_hidden_state
        if arguments.dense:
            log_s = F.linear(hidden, head.weight).flatten(0, 1).log_softmax(1)
            log_t = F.linear(teacher_hidden, teacher_rows.detach()).flatten(0, 1).log_softmax(1)
            loss = F.kl_div(log_s, log_t, reduction="batchmean", log_target=True)
        else:  # `batch` only says which tokens are scored, which here is all of them.
            taught_by = vp_xent.Teacher(teacher_hidden, teacher_rows)
            loss = head.distillation_loss(hidden, batch, taught_by).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"step {step + 1}: KL {losses[-1]:.5f}", flush=True)
    return losses


def main() -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--dense", action="store_true", help="use PyTorch's loss, on one device")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if "RANK" not in os.environ:
        return train(arguments, device)
    if arguments.dense:
        parser.error("--dense needs whole heads: run it without torchrun")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    losses = train(arguments, device)
    gc.collect()  # The head must let go of its process group.
    dist.destroy_process_group()
    return losses


if __name__ == "__main__":
    main()
