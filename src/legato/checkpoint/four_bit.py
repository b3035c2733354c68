"""Weights as four-bit codes with a scale for each group of columns: int4, NVFP4 and MXFP4."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self, assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.fp8 import LARGEST_CODE, power_of_two_scales

INT4_GROUPS = (32, 64, 128)  # a checkpoint's larger groups are held as these, by repeating their scales
SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SYMMETRIC_ZERO = 8
ZERO_BITS = 4

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is the sign
_PLANE_MULTIPLE = 32  # the columns of a fragment
_FLOAT32_MANTISSA_BITS = 23
_LARGEST_E8M0 = 252  # under a larger scale, the largest code overflows


class Format(StrEnum):
    INT4 = "int4"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"


@dataclass(frozen=True)
class FourBit:
    """The scheme of a matrix."""

    format: Format
    group: int  # the columns that share a scale; a row's last group may be short
    symmetric: bool = True  # every zero of int4 is SYMMETRIC_ZERO
    scale_dtype: torch.dtype = torch.uint8  # int4's are one of SCALE_DTYPES

    @property
    def finest_group(self) -> int:
        """A matrix can be cut at any multiple of so many columns."""
        return min(self.group, INT4_GROUPS[0])

    def cut_at(self, columns: int) -> Self:
        """That of its pieces, if it is cut after every so many columns."""
        return replace(self, group=math.gcd(self.group, columns))

    @property
    def rounds_scales(self) -> bool:
        """In a tile, a zero takes the place of a float32 scale's last four bits."""
        return self.scale_dtype is torch.float32 and not self.symmetric

    def held_scales(self, scales: Tensor) -> Tensor:
        """Of int4. Those that lose four bits go to the nearest, and a NaN stays one."""
        scales = scales.to(self.scale_dtype)
        if not self.rounds_scales:
            return scales
        rounded = scales.view(torch.int32) + (1 << ZERO_BITS - 1) >> ZERO_BITS << ZERO_BITS
        return rounded.view(torch.float32).masked_fill_(scales.isnan(), math.nan)

    def quantize(self, rows: Tensor) -> "FourBitTensor":
        """Rounds to nearest, each row by itself. A weight that is not finite spoils a scale, so it shows."""
        count, columns = rows.shape
        groups = F.pad(rows, (0, -columns % self.group)).reshape(count, -1, self.group)
        least, most = (extreme.float() for extreme in groups.aminmax(dim=2))
        largest, extra = torch.maximum(-least, most).abs_(), None  # or that of zeros may be -0
        match self.format:
            case Format.INT4:
                scales, extra = self._int4_grid(least.clamp_max(0), most.clamp_min(0), largest)
                codes = _divided(groups, scales.float()).round_().add_(extra[..., None]).clamp_(0, 15)
            case Format.NVFP4:
                steps = largest * (1 / _E2M1[-1])
                extra = power_of_two_scales(steps.amax(1, keepdim=True))
                scales = (steps / extra).nan_to_num_(LARGEST_CODE).to(torch.float8_e4m3fn)
                codes, scales = _to_e2m1(_divided(groups, scales.float() * extra)), scales.view(torch.uint8)
            case Format.MXFP4:
                scales = _to_e8m0(largest)
                codes = _to_e2m1(_divided(groups, _from_e8m0(scales)))
            case _:
                assert_never(self.format)
        return FourBitTensor(self, codes.to(torch.uint8).flatten(1)[:, :columns], scales, extra)

    def _int4_grid(self, least: Tensor, most: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and the zeros. A GPU divides by a number through its reciprocal, so a CPU does too."""
        scales = self.held_scales((2 * largest if self.symmetric else most - least) * (1 / 15))
        if self.symmetric:
            return scales, torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        return scales, (-least / scales).nan_to_num_(0).round_().clamp_(0, 15).to(torch.uint8)


INT4 = FourBit(Format.INT4, 128, symmetric=False, scale_dtype=torch.bfloat16)  # as it is made at load
NVFP4 = FourBit(Format.NVFP4, 16)
MXFP4 = FourBit(Format.MXFP4, 32)


class FourBitTensor(NamedTuple):
    """
    int4:  (code - zero) * scale
    NVFP4: e2m1(code) * e4m3(scale) * the row's scale
    MXFP4: e2m1(code) * 2 ** (scale - 127)
    """

    scheme: FourBit
    codes: Tensor  # uint8 [rows, columns], one to a byte
    scales: Tensor  # [rows, groups]
    extra: Tensor | None = None  # int4's zeros, uint8 [rows, groups]; NVFP4's row scales, float32 [rows, 1]

    @property
    def planes(self) -> tuple[Tensor, ...]:
        """What a codec gets, in whole fragments."""
        columns = self.codes.shape[1]
        _, *planes = self.cut(0, columns + -columns % _PLANE_MULTIPLE, self.scheme)
        return tuple(plane for plane in planes if isinstance(plane, Tensor))

    def cut(self, first: int, count: int, scheme: FourBit) -> "FourBitTensor":
        """Those columns, with weights of 0 past the last. No group of `scheme` may span two of its own."""
        if (first, count, scheme) == (0, self.codes.shape[1], self.scheme):
            return self
        starts = torch.arange(first, first + count, scheme.group, device=self.codes.device)
        groups = (starts // self.scheme.group).clamp_max_(self.scales.shape[1] - 1)
        kept, extra = self.codes[:, first : first + count], self.extra
        codes = F.pad(kept, (0, count - kept.shape[1]))
        if scheme.format is Format.INT4 and extra is not None:
            extra = extra[:, groups]
            codes[:, kept.shape[1] :] = extra[:, -1:]  # past the last column, all groups repeat the last
        return FourBitTensor(scheme, codes, self.scales[:, groups], extra)

    def dequantize(self) -> Tensor:
        """In float32, which is exact unless a scale in float32 is more than a power of two."""
        (count, columns), group = self.codes.shape, self.scheme.group
        codes = F.pad(self.codes, (0, self.scales.shape[1] * group - columns)).reshape(count, -1, group)
        scales = self.scales[..., None]
        match self.scheme.format, self.extra:
            case Format.INT4, Tensor() as zeros:
                weights = codes.float().sub_(zeros[..., None]).mul_(scales.float())
            case Format.NVFP4, Tensor() as by_row:
                steps = scales.view(torch.float8_e4m3fn).float()
                weights = _from_e2m1(codes).mul_(steps).mul_(by_row[..., None])
            case Format.MXFP4, None:
                weights = _from_e2m1(codes).mul_(_from_e8m0(scales))
            case _:
                raise ValueError(f"these are not the planes of {self.scheme.format}")
        return weights.flatten(1)[:, :columns]


def _divided(groups: Tensor, scales: Tensor) -> Tensor:
    """In float32. Under a scale that is 0 or not finite, any code will do."""
    return (groups / scales[..., None]).nan_to_num_(0)


def _to_e2m1(values: Tensor) -> Tensor:
    """A code rises with the magnitude along three straight lines, and ties go to the even one."""
    size = values.abs()
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size.mul_(0.5).add_(4))
    return codes.round_().clamp_max_(7).add_(values < 0, alpha=8)


def _from_e2m1(codes: Tensor) -> Tensor:
    values = torch.tensor([sign * value for sign in (1, -1) for value in _E2M1], device=codes.device)
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


def _to_e8m0(largest: Tensor) -> Tensor:
    """It brings a group's largest weight within 3.5 to 7, so that at most a seventh is clipped."""
    quarter = 1 << _FLOAT32_MANTISSA_BITS - 2
    exponents = (largest.view(torch.int32) + quarter >> _FLOAT32_MANTISSA_BITS) - 2
    return exponents.clamp_(1, _LARGEST_E8M0).where(largest.isfinite(), 0xFF).to(torch.uint8)


def _from_e8m0(scales: Tensor) -> Tensor:
    """The least is a subnormal float32."""
    bits = scales.int() << _FLOAT32_MANTISSA_BITS
    return bits.clamp_min_(1 << _FLOAT32_MANTISSA_BITS - 1).view(torch.float32)
