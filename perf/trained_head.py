#!/usr/bin/env python3
"""Saves a trained model's head, and its hidden states and labels on some text, for peers.py."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

SEQUENCES, LENGTH = 16, 512


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("text", type=Path, nargs="+", help="UTF-8 files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    text = "".join(path.read_text(encoding="utf-8") for path in options.text)
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids
    if len(ids) <= (count := SEQUENCES * LENGTH):
        parser.error(f"the text has {len(ids)} tokens, and more than {count} are needed")
    tokens = torch.tensor(ids[: count + 1])
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32
    )
    hidden = model.base_model(tokens[:-1].view(SEQUENCES, LENGTH)).last_hidden_state
    head = {"hidden": hidden.flatten(0, 1), "weight": model.get_output_embeddings().weight}
    saved = {name: tensor.bfloat16() for name, tensor in head.items()}
    torch.save(saved | {"labels": tokens[1:].clone()}, options.out)


if __name__ == "__main__":
    main()
