"""The baselines: timm behind LitServe, and a timm training loop. Each runs as its own process.

Usage: python -m benchmarks.speed.plain_timm serve BACKBONE PORT WORKERS BATCH
       python -m benchmarks.speed.plain_timm train BACKBONE PHOTOS
       python -m benchmarks.speed.plain_timm time BACKBONE serve|train
"""

import base64
import json
import math
import socket
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import litserve
import timm
import torch
import uvicorn
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from veilvit_shared.nn.hardware import choose_hardware

HARDWARE = choose_hardware()  # the device, and the faster of fp32 and bf16
SERVING_TYPE = torch.bfloat16 if HARDWARE.bf16 else torch.float32  # faster than autocast
TO_SQUARE = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.PILToTensor(),
    ]
)


def logits(model: torch.nn.Module, pixels: Tensor) -> Tensor:
    with HARDWARE.autocast():
        return model(pixels.to(HARDWARE.device) / 127.5 - 1).float()


class Classifier(litserve.LitAPI):
    backbone: str
    threads: int

    def setup(self, device: str) -> None:
        torch.set_num_threads(self.threads)
        self.model = timm.create_model(self.backbone, pretrained=True, num_classes=5)
        self.model.to(HARDWARE.device, SERVING_TYPE).eval()

    def decode_request(self, request: dict[str, str]) -> Tensor:
        pixels = torch.frombuffer(bytearray(base64.b64decode(request["pixels"])), dtype=torch.uint8)
        return pixels.view(224, 224, 3).permute(2, 0, 1)

    @torch.inference_mode()
    def predict(self, pixels: Tensor) -> Tensor:
        batch = pixels.reshape(-1, 3, 224, 224).to(HARDWARE.device, SERVING_TYPE)
        return self.model(batch / 127.5 - 1).float().cpu()

    def encode_response(self, output: Tensor) -> dict[str, Any]:
        return {"logits": output.flatten().tolist()}


def serve(backbone: str, port: str, workers: str, batch: str, kind: type = Classifier) -> None:
    api = kind(max_batch_size=int(batch), batch_timeout=0.005 * (int(batch) > 1))
    api.backbone, api.threads = backbone, torch.get_num_threads() // int(workers)
    server = litserve.LitServer(api, devices=1, workers_per_device=int(workers), timeout=False)
    bind = uvicorn.Config.bind_socket

    def bind_without_delay(config: uvicorn.Config) -> socket.socket:
        """As our server does. Otherwise a reply can wait 40 ms for an acknowledgement."""
        (listener := bind(config)).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    uvicorn.Config.bind_socket = bind_without_delay
    server.run("127.0.0.1", int(port), log_level="error", generate_client_file=False)


def train(backbone: str, photos: str) -> None:
    """One epoch of full fine-tuning. It prints when that ended, and then the test accuracy."""
    folders = (datasets.ImageFolder(Path(photos, split), TO_SQUARE) for split in ("train", "test"))
    learning, testing = (DataLoader(folder, 16, shuffle=True) for folder in folders)
    model = timm.create_model(backbone, pretrained=True, num_classes=len(learning.dataset.classes))
    model.to(HARDWARE.device)
    torch.nn.init.zeros_(model.head.weight)
    body = [weight for name, weight in model.named_parameters() if not name.startswith("head")]
    groups = [{"params": body, "lr": 6e-5}, {"params": model.head.parameters(), "lr": 2e-3}]
    optimiser, steps = torch.optim.AdamW(groups, weight_decay=0.05, fused=True), len(learning)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda n: min((n + 1) / (0.1 * steps), (1 + math.cos(math.pi * n / steps)) / 2)
    )
    for pixels, labels in learning:
        scores = logits(model, pixels)
        torch.nn.functional.cross_entropy(scores, labels.to(HARDWARE.device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    ended = time.time()
    with torch.inference_mode():
        right = sum((logits(model.eval(), x).argmax(1).cpu() == y).sum() for x, y in testing)
    print(json.dumps({"ended": ended, "accuracy": int(right) / len(testing.dataset)}))


def time_attention(backbone: str, work: str) -> None:
    """Print the least seconds for a batch, unfused and then fused. They take turns, for noise."""
    training, models = work == "train", []
    for fused in (False, True):
        timm.layers.set_fused_attn(fused)
        model = timm.create_model(backbone).requires_grad_(training)
        models.append(model.to(HARDWARE.device, torch.float32 if training else SERVING_TYPE))
    pixels = torch.randint(256, (4, 3, 224, 224))

    def run(model: torch.nn.Module) -> float:
        total = logits(model, pixels).sum()
        if training:
            total.backward()
        return total.item()

    rounds = [[timeit.timeit(partial(run, each), number=1) for each in models] for _ in range(12)]
    print(*map(min, zip(*rounds, strict=True)))


if __name__ == "__main__":
    {"serve": serve, "train": train, "time": time_attention}[sys.argv[1]](*sys.argv[2:])
