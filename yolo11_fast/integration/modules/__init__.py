"""Swaps of a network's modules. Each module gets the first of these that matches it and knows its code."""

from yolo11_fast.integration.modules import blocks, head, relatives
from yolo11_fast.integration.modules.base import ModuleSwap

MODULE_SWAPS: tuple[type[ModuleSwap], ...] = (
    blocks.ConvSwap,
    blocks.AttentionSwap,
    blocks.PoolSwap,
    blocks.PSABlockSwap,
    blocks.C3Swap,
    blocks.C2PSASwap,
    blocks.C2fSwap,
    blocks.BottleneckSwap,
    relatives.AreaAttentionSwap,
    relatives.AreaBlockSwap,
    relatives.A2C2fSwap,
    relatives.C2Swap,
    relatives.SPPElanSwap,
    relatives.ElanSwap,
    relatives.ADownSwap,
    relatives.PSASwap,
    relatives.CIBSwap,
    head.InferenceSwap,
    head.BoxesSwap,
    head.InlineSwap,
)
