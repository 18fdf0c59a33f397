"""What the `transformers` library makes of some inputs. It runs in a process of its own, beside PyTorch.

Its argument is a JSON file of jobs. A job with `config` first saves a small model with random weights to its folder.
"""

import json
import sys

import numpy as np
import torch
import transformers
from PIL import Image


def save_random(job):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**job["config"]))
    for weights in model.parameters():
        weights.data += 0.2 * torch.randn_like(weights)  # or every scale would be 1, and every bias 0
    model.to(getattr(torch, job.get("dtype", "float32"))).save_pretrained(job["model"], **job.get("saving", {}))


def embeddings(job):
    model = transformers.AutoModel.from_pretrained(job["model"], dtype=torch.float32).eval()
    if "texts" in job:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.get("tokenizer", job["model"]))
        tokens = tokenizer(job["texts"], padding=True, truncation=True, max_length=job["length"], return_tensors="pt")
        states, mask = model(tokens["input_ids"], tokens["attention_mask"])[0], tokens["attention_mask"][..., None]
        return (states * mask).sum(1) / mask.sum(1)
    settings = transformers.ImageProcessingMixin.get_image_processor_dict(job["model"])[0]
    pixels = np.stack([np.asarray(Image.open(path)) / 255 for path in job["images"]])
    pixels = torch.tensor((pixels - settings["image_mean"]) / settings["image_std"]).permute(0, 3, 1, 2).float()
    return model(pixels, **{"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {})[0][:, 0]


if __name__ == "__main__":
    with open(sys.argv[1]) as file, torch.no_grad():
        for job in json.load(file):
            if "config" in job:
                save_random(job)
            np.save(job["out"], embeddings(job).numpy())
