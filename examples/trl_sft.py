"""Fine-tune a chat model on Python's documentation with trl's SFT and LoRA."""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import vp_xent.integrations.trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> list[float]:
    """Return each step's loss."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--stock", action="store_true", help="leave trl unpatched")
    arguments = parser.parse_args()
    if not arguments.stock:
        vp_xent.integrations.trl.patch()  # the one line

    chats = [
        {
            "prompt": [{"role": "user", "content": f"Explain {topic} in Python."}],
            "completion": [{"role": "assistant", "content": " ".join(text.split()[:50])}],
        }
        for topic, text in sorted(topics.items())
    ]
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            bf16=torch.cuda.is_available(),
            model_init_kwargs={"dtype": torch.float32},
        )
        lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
        trainer = SFTTrainer(
            arguments.model, settings, train_dataset=Dataset.from_list(chats), peft_config=lora
        )
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    main()
