"""Random 4-bit weights in each exporter's layout, packed without any of Glowplug's code."""

from dataclasses import dataclass

import numpy as np
import torch

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
EXPORTERS = ("awq", "gptq", "gptq_v2", "ct")


def words(elements, order=range(8), offset=0):
    """Pack the last dimension, eight to an int32. `offset` is taken from each whole word."""
    array = np.pad(elements.numpy().astype(np.int64), [(0, 0), (0, -elements.shape[1] % 8)])
    total = sum(array[:, element::8] * 16**nibble for nibble, element in enumerate(order))
    return torch.from_numpy(((total - offset) % 2**32).astype(np.uint32).view(np.int32))


@dataclass(frozen=True)
class Export:
    exporter: str
    group_size: int = 128
    symmetric: bool = False
    act_order: bool = False

    def __str__(self):
        flags = ["sym"] * self.symmetric + ["act_order"] * self.act_order
        return "-".join([self.exporter, f"g{self.group_size}", *flags])

    @property
    def config(self):
        if self.exporter == "awq":
            own = {"quant_method": "awq", "version": "gemm", "zero_point": not self.symmetric}
            return own | {"bits": 4, "group_size": self.group_size}
        if self.exporter != "ct":
            return {
                "quant_method": "gptq",
                "checkpoint_format": self.exporter,
                "bits": 4,
                "group_size": self.group_size,
                "sym": self.symmetric,
                "desc_act": self.act_order,
                "meta": {"quantizer": ["gptqmodel:7.7.0"]},
            }
        is_grouped = self.group_size > 0
        weights = {
            "num_bits": 4,
            "type": "int",
            "symmetric": self.symmetric,
            "strategy": "group" if is_grouped else "channel",
            "group_size": self.group_size if is_grouped else None,
            "actorder": "group" if self.act_order else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", r"re:.*\.gate$"],
        }

    def module(self, prefix, n, k, order=None):
        """Return the tensors of a random weight, and its values. `order` shuffles the groups."""
        group = torch.arange(k) // (k if self.group_size < 0 else self.group_size)
        shape = n, int(group[-1]) + 1
        if self.act_order:
            group = group[torch.randperm(k) if order is None else order]
        codes = torch.randint(16, (n, k))
        zeros = torch.full(shape, 8) if self.symmetric else torch.randint(16, shape)
        scale_dtype = torch.bfloat16 if self.exporter == "ct" else torch.float16
        scales = ((0.5 + torch.rand(shape)) * 0.15 * k**-0.5).to(scale_dtype)
        dense = (codes - zeros[:, group]) * scales.float()[:, group]

        if self.exporter == "ct":
            tensors = {"weight_packed": words(codes), "weight_scale": scales}
            tensors["weight_shape"] = torch.tensor([n, k])
            if not self.symmetric:
                tensors["weight_zero_point"] = words(zeros.T).T
            if self.act_order:
                tensors["weight_g_idx"] = group.int()
        elif self.exporter == "awq":
            tensors = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
            tensors["scales"] = scales.T
        else:
            offset = 0x11111111 if self.exporter == "gptq" else 0
            tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T, offset=offset)}
            tensors |= {"scales": scales.T, "g_idx": group.int()}
        return {f"{prefix}.{name}": each.contiguous() for name, each in tensors.items()}, dense


# Between them, these have every option of every exporter.
EXPORTS = (
    Export("awq"),
    Export("gptq", 64, symmetric=True, act_order=True),
    Export("gptq", 32),
    Export("gptq_v2", -1),
    Export("ct", symmetric=True),
    Export("ct", 32, act_order=True),
)
