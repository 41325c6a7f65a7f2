"""A program that the first release exported, and how it did so.

Only public names are used, so this runs under any release:

    PYTHONPATH=OLD_CHECKOUT/src python tests/support/exported.py FILE
"""

import sys

import torch

import attnc


class Layer(torch.nn.Module):
    def forward(self, x, bias):
        attention, heads = attnc.torch.scaled_dot_product_attention, x.transpose(1, 2)
        shared = heads[:, :2]
        causal = attention(heads, shared, shared, is_causal=True, scale=0.3, enable_gqa=True)
        return causal, attention(heads, heads, heads, bias, dropout_p=0.25)


def inputs(length):
    random = torch.Generator().manual_seed(0)
    shapes = (2, length, 4, 16), (length, length)
    return tuple(torch.randn(shape, generator=random).requires_grad_() for shape in shapes)


if __name__ == "__main__":
    length = torch.export.Dim.DYNAMIC
    program = torch.export.export(Layer(), inputs(20), dynamic_shapes=({1: length}, [length] * 2))
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths
    torch.export.save(program, sys.argv[1])
