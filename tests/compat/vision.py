"""Image classifiers from torchvision and timm, which need a build of torch that they pair with."""

import importlib
from dataclasses import dataclass

import torch
from transformers.modeling_outputs import ImageClassifierOutput


class WithLoss(torch.nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels, labels):
        logits = self.classifier(pixels)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return ImageClassifierOutput(loss=loss, logits=logits)


@dataclass(frozen=True)
class Classifier:
    kind: str
    module: str
    model_class: str
    arguments: dict

    def build(self):
        model_class = getattr(importlib.import_module(self.module), self.model_class)
        return WithLoss(model_class(num_classes=2, **self.arguments)).train()

    def batch(self):
        return {"pixels": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}


CLASSIFIERS = {
    "densenet": Classifier(
        "convnet",
        "torchvision.models",
        "DenseNet",
        {"growth_rate": 4, "block_config": (2,), "num_init_features": 8, "memory_efficient": True},
    ),
    "shufflenet": Classifier(
        "convnet",
        "torchvision.models",
        "ShuffleNetV2",
        {"stages_repeats": [2, 1, 1], "stages_out_channels": [8, 8, 8, 8, 8]},
    ),
    "mlp-mixer": Classifier(
        "vision", "timm.models", "MlpMixer", {"img_size": 32, "num_blocks": 1, "embed_dim": 16}
    ),
    "xcit": Classifier(
        "vision",
        "timm.models",
        "Xcit",
        {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2, "cls_attn_layers": 1},
    ),
}
