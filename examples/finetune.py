"""Fine-tune a Hugging Face model on Python's documentation, with or without the fused loss."""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from vp_xent.integrations.transformers import patch

CONTEXT = 128


def main() -> list[float]:
    """Returns the held-out loss, each step's loss, and the held-out loss again."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched")
    arguments = parser.parse_args()

    try:
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load {arguments.model}: {str(error).splitlines()[0]}\n")
    if not arguments.stock:
        patch(model)  # the one line

    text = "\n".join(topics[key] for key in sorted(topics))
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    windows = torch.tensor(ids).unfold(0, CONTEXT, CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
        )
        examples = [{"input_ids": window, "labels": window} for window in windows]
        trainer = Trainer(model, settings, train_dataset=examples[8:], eval_dataset=examples[:8])
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss {before:.3f} -> {after:.3f}")
    return [before, *(log["loss"] for log in trainer.state.log_history if "loss" in log), after]


if __name__ == "__main__":
    main()
