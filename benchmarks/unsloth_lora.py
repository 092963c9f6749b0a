"""Train with unsloth-zoo's MLX trainer, which has no command, as mlx_lm.lora does by default.

It reads the chats of train.jsonl, each of which ends with a reply, and computes in float32.
Gradient checkpointing is off, since that is faster.
"""

import argparse
import json
from pathlib import Path

from unsloth_zoo.mlx.loader import FastMLXModel
from unsloth_zoo.mlx.trainer import MLXTrainer, MLXTrainingConfig


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--mask-prompt", action="store_true")
    parser.add_argument("--iters", type=int, required=True)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--num-layers", type=int, default=16)
    parser.add_argument("--max-seq-length", type=int, default=2048)
    parser.add_argument("--steps-per-report", type=int, default=10)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    model, tokenizer = FastMLXModel.from_pretrained(
        options.model, options.max_seq_length, "float32", load_in_4bit=False, text_only=True
    )
    model = FastMLXModel.get_peft_model(
        model,
        r=8,
        lora_alpha=160,
        finetune_last_n_layers=options.num_layers,
        use_gradient_checkpointing=False,
    )
    lines = (options.data / "train.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    config = MLXTrainingConfig(
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=1,
        max_steps=options.iters,
        max_seq_length=options.max_seq_length,
        logging_steps=options.steps_per_report,
        completion_only_loss=options.mask_prompt,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        warmup_steps=0,
        optim="adam",
        weight_decay=0.0,
        gradient_checkpointing=False,
        append_eos=False,
        report_to="none",
    )
    MLXTrainer(model, tokenizer, rows, args=config).train()


if __name__ == "__main__":
    main()
