"""A second baseline: timm in OpenVINO's int8, as NNCF makes it, behind LitServe.

Usage: python -m benchmarks.speed.plain_openvino make BACKBONE PIXELS.npy OUT.xml
       python -m benchmarks.speed.plain_openvino serve MODEL.xml PORT WORKERS BATCH
"""

import sys

import numpy as np
import timm
import torch
from benchmarks.speed import plain_timm

from veilvit_server.serving.compiled import openvino  # which is kept from sending telemetry


def make(backbone: str, pixels: str, out: str) -> None:
    import nncf

    images = torch.tensor(np.load(pixels)).permute(0, 3, 1, 2) / 127.5 - 1
    model = timm.create_model(backbone, pretrained=True, num_classes=5).eval()
    graph = openvino.convert_model(model, example_input=images[:1], input=[-1, 3, 224, 224])
    smoothing = nncf.AdvancedSmoothQuantParameters(matmul=0.6)
    quantised = nncf.quantize(
        graph,
        nncf.Dataset(images[:, None].numpy()),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(images),
        advanced_parameters=nncf.AdvancedQuantizationParameters(smooth_quant_alphas=smoothing),
    )
    openvino.save_model(quantised, out)


class Classifier(plain_timm.Classifier):
    def setup(self, device: str) -> None:
        torch.set_num_threads(1)
        settings = {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        self.model = openvino.Core().compile_model(self.backbone, "CPU", settings)

    def predict(self, pixels: torch.Tensor) -> np.ndarray:
        return self.model((pixels.reshape(-1, 3, 224, 224) / 127.5 - 1).numpy())[0]


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(*sys.argv[2:])
    else:
        plain_timm.serve(*sys.argv[2:], kind=Classifier)
