"""`attnc.transformers.Cache`, and its layers."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from attnc.calls.quantized import unchecked
from attnc.calls.quantizing import quantize_on
from attnc.errors import InputError, UnsupportedError
from attnc.frontends.torch.tensors import untraced
from attnc.frontends.transformers.held import Held, Rounded
from attnc.frontends.transformers.tokens import Tokens

# To early releases of transformers `crop(0)` is a length. To later ones it removes no token.
_ZERO_IS_A_LENGTH = "max_length" in inspect.signature(DynamicLayer.crop).parameters


class Cache(DynamicCache):  # type: ignore[misc]
    """A `DynamicCache` that grows in place. With `bits` of 8 or 4 it is quantised."""

    def __init__(self, config: PreTrainedConfig, bits: int | None = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise InputError(f"config is a {type(config).__name__}; pass model.config.")
        if bits is not None and (bits.__class__ is not int or bits not in (4, 8)):
            raise InputError(f"bits is {bits!r}; give 8, 4 or None.")
        super().__init__(config=config)
        self.layers[:] = [_in_place_of(layer, bits) for layer in self.layers]

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """If one layer refuses, none is changed."""
        for layer in self.layers:
            if isinstance(layer, _SlidingLayer):
                layer.count_to_remove(*args, *kwargs.values())
        super().crop(*args, **kwargs)


def _in_place_of(layer: Any, bits: int | None) -> Any:
    if type(layer) is DynamicLayer:
        return _Layer(bits)
    if type(layer) is DynamicSlidingWindowLayer:
        return _SlidingLayer(bits, layer.sliding_window)
    if bits and isinstance(layer, CacheLayerMixin):
        raise UnsupportedError(
            f"This model keeps keys in a {type(layer).__name__}, which attnc cannot quantise; "
            "leave bits at None."
        )
    return layer


class _Side:
    """A layer's keys, or its values. It starts with those of `first`, and does not copy them."""

    def __init__(self, first: Tensor, bits: int | None) -> None:
        self._bits, self._dtype, self._dim = bits, first.dtype, first.shape[-1]
        self._origin: Tensor | None = None  # leads autograd to what was quantised
        self.tokens = Tokens(self._encoded(first))

    def extend(self, new: Tensor) -> None:
        self.tokens.extend(self._encoded(new))

    def check(self, name: str, new: Tensor) -> None:
        """A write in place would broadcast, or cross devices, where `torch.cat` refuses."""
        old = self.tokens.parts[0]
        if (new.shape[:-2], new.shape[-1], new.device) != (old.shape[:-2], self._dim, old.device):
            shape = (*old.shape[:-2], len(self.tokens), self._dim)
            raise InputError(
                f"The cache holds {name} of shape {shape} on {old.device}, and the new ones are "
                f"{tuple(new.shape)} on {new.device}; call batch_repeat_interleave() for a larger "
                "batch, or reset() for another input."
            )

    def last(self, count: int) -> Tensor:
        values, *scalings = self.tokens.last(count)
        if not self._bits:
            return values
        form = unchecked(values, scalings[0], scalings[1] if self._bits == 4 else None, self._bits)
        dim, dtype = self._dim, self._dtype

        def elements() -> Tensor:
            return form.dequantize()[..., :dim].to(dtype).contiguous()

        def held() -> Tensor:
            return Held((*values.shape[:-1], dim), dtype, values.device, form, elements)

        return held() if self._origin is None else Rounded.apply(held, self._origin)

    def _encoded(self, x: Tensor) -> list[Tensor]:
        if not self._bits:
            return [x]
        if x.requires_grad or self._origin is not None:
            origin = Rounded.apply(lambda: torch.zeros(()), x, self._origin)
            self._origin, x = origin if origin.requires_grad else None, x.detach()
        if self._bits == 4 and self._dim % 2:  # a repeated number widens no block's range
            x = torch.cat([x, x[..., -1:]], -1)
        block = next((n for n in (32, 16) if x.shape[-1] % n == 0), None)
        return [part for part in quantize_on(None, x, self._bits, block) if part is not None]


def _tensor_of(name: str) -> Any:
    """Some models, and libraries that prune a cache, read and assign `keys` and `values`."""

    def read(layer: _Layer) -> Tensor | None:
        side = layer.sides.get(name)
        return side and side.last(len(side.tokens))

    def assign(layer: _Layer, tensor: Tensor | None) -> None:
        if tensor is None:
            layer.sides.pop(name, None)
        else:
            layer.sides[name] = _Side(tensor, layer.bits)

    return property(read, assign)


class _Layer(DynamicLayer):  # type: ignore[misc]
    keys, values = _tensor_of("keys"), _tensor_of("values")

    def __init__(self, bits: int | None, *others: Any) -> None:
        self.bits, self.sides = bits, dict[str, _Side]()
        super().__init__(*others)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.keys, self.values = (
            x.new_empty((*x.shape[:-2], 0, x.shape[-1])) for x in (key_states, value_states)
        )
        self.is_initialized = True

    @untraced
    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.get_seq_length():
            self.lazy_initialization(key_states, value_states)
        keys, values = self.sides["keys"], self.sides["values"]
        keys.check("keys", key_states)
        values.check("values", value_states)
        keys.extend(key_states)
        values.extend(value_states)
        return self._visible(key_states.shape[-2])

    def _visible(self, new: int) -> tuple[Tensor, Tensor]:
        return self.keys, self.values

    def _count_held(self) -> int:
        return len(self.sides["keys"].tokens) if "keys" in self.sides else 0

    def get_seq_length(self) -> int:
        return self._count_held()

    def reset(self) -> None:
        self.sides.clear()
        self.is_initialized = False

    def count_to_remove(self, given: int) -> int:
        """A negative number counts tokens to remove, and a positive one is the length to keep."""
        given, length = int(given), self.get_seq_length()
        is_length = given > 0 or (given == 0 and _ZERO_IS_A_LENGTH)
        return max(length - given, 0) if is_length else min(-given, length)

    def crop(self, tokens_to_remove: int) -> None:
        count = self.count_to_remove(tokens_to_remove)
        for side in self.sides.values():
            side.tokens.drop_last(count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for side in self.sides.values():
            side.tokens.select(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.get_seq_length():
            self.reorder_cache(self._rows().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if self.get_seq_length():
            self.reorder_cache(self._rows()[indices])

    def _rows(self) -> Tensor:
        part = self.sides["keys"].tokens.parts[0]
        return torch.arange(len(part), device=part.device)


class _SlidingLayer(_Layer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """While transformers sets `record_past`, tokens leave the window only at a `crop`."""

    record_past = False
    cumulative_length: int

    def _visible(self, new: int) -> tuple[Tensor, Tensor]:
        self.cumulative_length += new
        count = self.sliding_window - 1 + new
        visible = self.sides["keys"].last(count), self.sides["values"].last(count)
        if not self.record_past:
            self._slide()
        return visible

    def _slide(self) -> None:
        for side in self.sides.values():
            side.tokens.keep_last(self.sliding_window - 1)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        super().reset()
        self.cumulative_length, self.record_past = 0, False

    def count_to_remove(self, given: int) -> int:
        count = super().count_to_remove(given)
        needed = min(self.cumulative_length - count, self.sliding_window - 1)
        if needed and self._count_held() - count < needed:
            raise InputError(
                f"Removing {count} tokens needs keys that have left the window of "
                f"{self.sliding_window}; copy.deepcopy() the cache before those tokens, or where "
                "transformers has it, call activate_past_recording() then."
            )
        return count

    def crop(self, tokens_to_remove: int) -> None:
        count = self.count_to_remove(tokens_to_remove)
        super().crop(tokens_to_remove)
        self.cumulative_length -= count
        self._slide()
