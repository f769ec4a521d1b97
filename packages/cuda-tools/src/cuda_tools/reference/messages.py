"""The message codes, one tensor at a time."""

import torch

from cuda_tools.message_format import Codec, DecodeJob, EncodeJob, Sender, Slot, residual_values
from cuda_tools.reference.rounding import mix64

_MASK32 = (1 << 32) - 1
_HALVES = {Codec.BFLOAT16: torch.bfloat16, Codec.FLOAT16: torch.float16}


def _fractions(key: int, like: torch.Tensor) -> torch.Tensor:
    x = (torch.arange(len(like), device=like.device) * 0x9E3779B1 + (key & _MASK32)) & _MASK32
    x = ((x ^ x >> 16) * 0x21F0AAAD + (key >> 32)) & _MASK32
    x = (x ^ x >> 15) * 0x735A2D97 & _MASK32
    return (((x ^ x >> 15) >> 9).float() + 0.5) * 2**-23


def _mixed(x: torch.Tensor) -> torch.Tensor:
    """Return `mix64` of int64 values, which wrap as unsigned ones do but shift with their sign."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9 - 2**64),
        (27, 0x94D049BB133111EB - 2**64),
        (31, 1),
    ):
        x = (x ^ (x >> shift) & (2 ** (64 - shift) - 1)) * factor
    return x


def _positions(slot: Slot, like: torch.Tensor, rank: int, sender: int) -> torch.Tensor:
    length, key = len(like), mix64(slot.key ^ rank)
    if slot.noise is not None:
        return slot.noise.view(-1, slot.size)[sender].long()
    bits, signed_key = max((length - 1).bit_length() - 1, 0) // 2, key - (key >> 63 << 64)
    highs = (length - 1 >> bits) + 1
    x = torch.arange(slot.size, device=like.device)
    walking = torch.ones_like(x, dtype=torch.bool)
    while walking.any():
        low, high = x % 2**bits, x >> bits
        for turn in range(2):
            high = (
                high + ((_mixed((low | turn << 32) + signed_key) >> 32 & _MASK32) * highs >> 32)
            ) % highs
            low ^= _mixed((high | turn << 32) + signed_key) % 2**bits
        x = (high << bits | low).where(walking, x)
        walking = x >= length
    return (x + mix64(key) % length) % length


def _words(buffer: torch.Tensor, slot: Slot, length: int) -> torch.Tensor:
    return buffer.narrow(0, slot.offset, slot.nbytes(length)).view(torch.int32)


def _encode_dense(slot: Slot, v: torch.Tensor, words: torch.Tensor, rank: int) -> torch.Tensor:
    """Return the scale."""
    codes = (v < 0).long()
    if slot.codec == Codec.SIGN:
        scale = v.double().abs().mean().float() if slot.factor else v.new_ones(())
    else:
        norm, top = v.double().square().sum().sqrt().float(), v.new_tensor(2**slot.size - 1)
        scale = norm / top * slot.factor
        y = v.abs() * (top / norm).where(norm > 2**-100, 0)
        y = y.where(y < top, top)
        fractions = _fractions(mix64(slot.key ^ rank), v) if slot.noise is None else slot.noise
        codes = codes << slot.size | (y.floor() + (fractions < y - y.floor())).long()
    lanes = torch.arange(32, device=v.device)
    groups = torch.nn.functional.pad(codes, (0, -len(v) % 32)).view(-1, 1, 32)
    planes = groups >> lanes[: slot.size + 1, None].flip(0) & 1
    words[1:] = (planes << lanes).sum(2).flatten()
    words[:1] = scale.view(torch.int32)
    return scale


def _decoded(slot: Slot, like: torch.Tensor, sender: Sender, number: int) -> torch.Tensor:
    length = len(like)
    words = _words(sender.buffer, slot, length)
    floats = words.view(torch.float32)
    if slot.codec == Codec.WHOLE:
        return floats
    if slot.codec in _HALVES:
        return words.view(_HALVES[slot.codec])[:length].float()
    if slot.codec == Codec.TOP_K:
        positions = (words[slot.size :].long() & _MASK32).clamp(max=length - 1)
        return torch.zeros_like(like).index_add_(0, positions, floats[: slot.size])
    if slot.codec == Codec.RANDOM_K:
        return torch.zeros_like(like).index_add_(
            0, _positions(slot, like, sender.rank, number), floats
        )
    lanes = torch.arange(32, device=like.device)
    planes = words[1:].view(-1, slot.size + 1, 1) >> lanes & 1
    levels = (planes[:, 1:] << lanes[: slot.size, None].flip(0)).sum(1) + (slot.codec == Codec.SIGN)
    return (levels * floats[0] * (1 - 2 * planes[:, 0])).flatten()[:length]


def encode_messages(
    jobs: list[EncodeJob], buffer: torch.Tensor, rank: int, overflow: torch.Tensor
) -> None:
    for slot, source, old, new in jobs:
        v = source.view(-1) + (0 if old is None else residual_values(old))
        words = _words(buffer, slot, len(v))
        overflow |= ~v.isfinite().all()
        if slot.codec == Codec.WHOLE:
            words.copy_(v.view(torch.int32))
        elif slot.codec in _HALVES:
            halves = words.view(_HALVES[slot.codec])[: len(v)].copy_(v * slot.factor)
            overflow |= ~halves.isfinite().all()
        elif slot.codec in (Codec.SIGN, Codec.LEVELS):
            scale = _encode_dense(slot, v, words, rank)
            overflow |= ~scale.isfinite()
        else:
            if slot.codec == Codec.TOP_K:
                largest = v.abs().sort(descending=True, stable=True).indices[: slot.size]
                words[slot.size :] = positions = largest.sort().values
            else:
                positions = _positions(slot, v, rank, 0)
            words[: slot.size] = (v[positions] * slot.factor).view(torch.int32)
        if new is not None and slot.codec == Codec.SIGN:
            new[:-1], new[-1] = v, scale
        elif new is not None:
            weight = 1 / v.new_tensor(slot.factor) if slot.codec in _HALVES else 1
            new[:-1], new[-1] = v - _decoded(slot, v, Sender(buffer, 1, rank), 0) * weight, 0


def decode_messages(jobs: list[DecodeJob], senders: list[Sender], keep: float) -> None:
    for slot, target in jobs:
        total = target.view(-1).mul_(keep) if keep else target.view(-1).zero_()
        for number, sender in enumerate(senders):
            total += _decoded(slot, total, sender, number) * sender.weight
