"""Convert SmolLM2-135M-Instruct, a real text model, to FOLDER/model.gguf.

PYTHONPATH=deploy python tests/models/smollm.py FOLDER
"""

import argparse
from pathlib import Path

from smolvlm_to_gguf import TEXT_NAMES, read_json, save, text_model

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    config = read_json(REPO, "config.json")
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    names = {module.replace(".text_model", ""): name for module, name in TEXT_NAMES.items()}
    save(text_model(REPO, config, names, "<|im_end|>"), REPO, folder / "model.gguf")
