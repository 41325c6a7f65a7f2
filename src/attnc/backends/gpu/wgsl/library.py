"""What WGSL lacks, written in WGSL: 64-bit integers, and rounding to f16 in one known way.

A `pair` is a 64-bit integer as two words, of which `x` is the lower.
"""

from __future__ import annotations

import re

_SOURCE = """
fn extend(a: i32) -> pair { return pair(u32(a), u32(a >> 31u)); }

fn add64(a: pair, b: pair) -> pair {
  let low = a.x + b.x;
  return pair(low, a.y + b.y + u32(low < a.x));
}

fn sub64(a: pair, b: pair) -> pair { return pair(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn neg64(a: pair) -> pair { return sub64(pair(), a); }

fn abs64(a: pair) -> pair { return select(a, neg64(a), i32(a.y) < 0i); }

fn mul64(a: pair, b: pair) -> pair {
  let low = (a.x & 0xffffu) * (b.x & 0xffffu);
  let left = (a.x >> 16u) * (b.x & 0xffffu) + (low >> 16u);
  let right = (a.x & 0xffffu) * (b.x >> 16u) + (left & 0xffffu);
  let carry = (a.x >> 16u) * (b.x >> 16u) + (left >> 16u) + (right >> 16u);
  return pair(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn lt_i64(a: pair, b: pair) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }

fn lt_u64(a: pair, b: pair) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }

fn shl64(a: pair, n: u32) -> pair {
  let near = pair(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
  return select(near, pair(0u, a.x << (n & 31u)), n >= 32u);
}

fn shr_u64(a: pair, n: u32) -> pair {
  let near = pair((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
  return select(near, pair(a.y >> (n & 31u), 0u), n >= 32u);
}

fn shr_i64(a: pair, n: u32) -> pair {
  let signs = pair(u32(i32(a.y) >> 31u));
  return shr_u64(a ^ signs, n) ^ signs;
}

fn length64(a: pair) -> i32 {
  return i32(select(firstLeadingBit(a.x) + 1u, firstLeadingBit(a.y) + 33u, a.y != 0u));
}

fn quotient_u64(a: pair, b: pair) -> pair {
  // Long division, unless the hardware can do it.
  let short = (a.y | b.y) == 0u;
  var whole = pair(select(0u, a.x / b.x, short), 0u);
  var rest = a;
  for (var bit = select(length64(a) - length64(b), -1i, short); bit >= 0i; bit--) {
    let part = shl64(b, u32(bit));
    let fits = !lt_u64(rest, part);
    rest = select(rest, sub64(rest, part), fits);
    whole = pair((whole.x << 1u) | u32(fits), (whole.y << 1u) | (whole.x >> 31u));
  }
  return whole;
}

fn quotient_i64(a: pair, b: pair) -> pair {
  let size = quotient_u64(abs64(a), abs64(b));
  return select(size, neg64(size), i32(a.y ^ b.y) < 0i);
}

fn u64_to_f32(a: pair) -> f32 {
  // The lowest bit stands for all that are shifted out, so there is only one rounding.
  let n = u32(max(length64(a) - 32i, 0i));
  let top = shr_u64(a, n);
  return f32(top.x | u32(any(shl64(top, n) != a))) * bitcast<f32>((127u + n) << 23u);
}

fn i64_to_f32(a: pair) -> f32 { return u64_to_f32(abs64(a)) * select(1f, -1f, i32(a.y) < 0i); }

fn f32_to_u64(a: f32) -> pair {
  let bits = bitcast<u32>(max(a, 0.5f));
  let power = (bits >> 23u) - 127u;
  let size = shr_u64(pair(0u, (bits << 8u) | 0x80000000u), (63u - power) & 63u);
  return select(select(size, ~pair(), a >= 0x1p64f), pair(), a < 1f);
}

fn f32_to_i64(a: f32) -> pair {
  let size = f32_to_u64(min(abs(a), 0x1p63f));
  return select(sub64(size, pair(size.y >> 31u, 0u)), neg64(size), a < 0f);
}

fn f32_to_i32(a: f32) -> i32 { return select(i32(a), 0x7fffffffi, a >= 0x1p31f); }

fn f32_to_u32(a: f32) -> u32 { return select(u32(a), 0xffffffffu, a >= 0x1p32f); }

fn f32_to_f16(a: f32) -> u32 {
  // WGSL's own conversions may round either way, and leave overflow open.
  let size = bitcast<u32>(a) & 0x7fffffffu;
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let denormal = u32(round(bitcast<f32>(min(size, 0x38800000u)) * 0x1p24f));
  let half = select(select(normal, 0x7e00u, size > 0x7f800000u), denormal, size < 0x38800000u);
  return half | ((bitcast<u32>(a) >> 16u) & 0x8000u);
}
"""
_FUNCTIONS = {text[len("fn ") : text.index("(")]: text for text in _SOURCE.strip().split("\n\n")}


def library_for(code: str) -> list[str]:
    """The functions that `code` calls, and those that they call."""
    called = set(re.findall(r"(\w+)\(", code))
    for name in reversed(_FUNCTIONS):  # each calls only earlier ones
        if name in called:
            called.update(re.findall(r"(\w+)\(", _FUNCTIONS[name]))
    return [text for name, text in _FUNCTIONS.items() if name in called]
