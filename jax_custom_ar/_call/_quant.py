"""Quantisation specs, and the result type that holds codes and scales."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_custom_ar._call._arguments import FLOAT32, flag, number, scalar
from jax_custom_ar._call._scale_layouts import (
    BlockLayout,
    DynamicLayout,
    Layout,
    linear_values,
    shape_in,
)

_STATIC = {"static": True}
_NO_CEILING = float(FLOAT32.max)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormOutput:
    """The results of a fused norm. One that was not asked for is None, and was never written."""

    norm: jax.Array | None
    residual: jax.Array
    quant: jax.Array | None = None
    scales: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Format:
    """The static part of a quantisation spec. `block` columns share a scale; None is the row."""

    kind: Literal["fp8", "dynamic_fp8", "dynamic_int8", "mxfp8", "mxfp4", "nvfp4"]
    block: int | None = None
    layout: Layout = "linear"
    power_of_two: bool = False
    min_scale: float = 0.0
    max_abs: float = _NO_CEILING

    @property
    def dynamic(self) -> bool:
        return self.kind.startswith("dynamic")

    @property
    def tiled(self) -> bool:
        """Whether the scales of different rows lie among one another."""
        return self.layout != "linear"

    @property
    def code_dtype(self) -> DTypeLike:
        if self.kind == "dynamic_int8":
            return jnp.int8
        return jnp.float4_e2m1fn if self.kind.endswith("fp4") else jnp.float8_e4m3fn

    @property
    def scale_dtype(self) -> DTypeLike | None:
        if self.dynamic:
            return jnp.int32 if self.layout == "packed" else jnp.float32
        return {"fp8": None, "nvfp4": jnp.float8_e4m3fn}.get(self.kind, jnp.float8_e8m0fnu)

    def linear(self) -> "Format":
        return dataclasses.replace(self, layout="linear")

    def block_columns(self, columns: int) -> int:
        return min(self.block or columns, columns)

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block_columns(columns))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape_in(self.layout, (*shape[:-1], self.blocks(shape[-1])))

    def attributes(self, columns: int) -> dict[str, Any]:
        tiles = "none" if self.layout in ("linear", "swizzled") else self.layout
        return {
            "quant": self.kind,
            "quant_block": self.block_columns(columns),
            "swizzled": self.layout == "swizzled",
            "tiles": tiles,
            "power_of_two": self.power_of_two,
            "min_scale": self.min_scale,
            "max_abs": self.max_abs,
        }


def column_scales(fmt: Format, scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The float32 block scale of every element of a quantised array of that shape."""
    columns = shape[-1]
    expected = fmt.scales_shape(shape)
    if scales.shape != expected or scales.dtype != fmt.scale_dtype:
        raise ValueError(
            f"out.scales is {scales.dtype}{list(scales.shape)}, but this spec gives "
            f"{jnp.dtype(fmt.scale_dtype)}{list(expected)}; dequantize with the spec of the call"
        )
    values = linear_values(fmt.layout, scales, (*shape[:-1], fmt.blocks(columns)))
    return jnp.repeat(values, fmt.block_columns(columns), axis=-1)[..., :columns]


class _Quantizer:
    """What every spec offers."""

    def __post_init__(self) -> None:
        self.format  # noqa: B018 It checks the static fields.

    @property
    def format(self) -> Format:
        raise NotImplementedError

    def dequantize(self, out: NormOutput) -> jax.Array:
        """The float32 values that `out.quant` and `out.scales` stand for."""
        fmt = self.format
        scaled = fmt.scale_dtype is not None
        if out.quant is None or out.quant.dtype != fmt.code_dtype or scaled == (out.scales is None):
            raise ValueError(
                f"out was not quantised by {type(self).__name__}; "
                "dequantize with the spec that was passed as quant="
            )
        values = jnp.asarray(out.quant).astype(jnp.float32)
        if out.scales is not None:
            values *= column_scales(fmt, jnp.asarray(out.scales), values.shape)
        return values * scalar(jnp.asarray(getattr(self, "scale", 1), jnp.float32))


def _checked(layout: Layout, known: Any) -> Layout:
    if layout not in get_args(known):
        raise ValueError(f"layout is {layout!r}; use {' or '.join(map(repr, get_args(known)))}")
    return layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FP8(_Quantizer):
    """float8_e4m3fn with one given scale: the norm is about `quant * scale`."""

    scale: ArrayLike

    @property
    def format(self) -> Format:
        return Format("fp8")


@dataclasses.dataclass(frozen=True)
class _Dynamic(_Quantizer):
    block: int | None = dataclasses.field(default=None, metadata=_STATIC)
    layout: DynamicLayout = dataclasses.field(default="linear", metadata=_STATIC)
    power_of_two: bool = dataclasses.field(default=False, metadata=_STATIC, kw_only=True)
    min_scale: float = dataclasses.field(default=0.0, metadata=_STATIC, kw_only=True)
    max_abs: float | None = dataclasses.field(default=None, metadata=_STATIC, kw_only=True)

    def _format(self, kind: Literal["dynamic_fp8", "dynamic_int8"]) -> Format:
        if self.block is not None and (type(self.block) is not int or self.block < 1):
            raise ValueError(f"block is {self.block!r}; use a positive int, or None for whole rows")
        if (floor := number("min_scale", self.min_scale, 0, "from 0 to 1")) > 1:
            raise ValueError(f"min_scale is {floor}; it must be from 0 to 1")
        ceiling = _NO_CEILING if self.max_abs is None else self.max_abs
        return Format(
            kind,
            self.block,
            _checked(self.layout, DynamicLayout),
            flag("power_of_two", self.power_of_two) or self.layout == "packed",
            floor,
            number("max_abs", ceiling, float(FLOAT32.tiny), "positive and finite"),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicFP8(_Dynamic):
    """float8_e4m3fn with a float32 scale for every `block` columns, or for the whole row.

    A scale is `max(min(the block's largest magnitude, max_abs) / 448, min_scale)`, which
    `power_of_two` rounds up. The layout "packed" implies that.
    """

    @property
    def format(self) -> Format:
        return self._format("dynamic_fp8")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicInt8(_Dynamic):
    """As `DynamicFP8`, with int8 codes from -127 to 127."""

    @property
    def format(self) -> Format:
        return self._format("dynamic_int8")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MXFP8(_Quantizer):
    """float8_e4m3fn with a power-of-two scale for every 32 columns."""

    layout: BlockLayout = dataclasses.field(default="linear", metadata=_STATIC)

    @property
    def format(self) -> Format:
        return Format("mxfp8", 32, _checked(self.layout, BlockLayout))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MXFP4(_Quantizer):
    """float4_e2m1fn with a power-of-two scale for every 32 columns."""

    layout: BlockLayout = dataclasses.field(default="linear", metadata=_STATIC)

    @property
    def format(self) -> Format:
        return Format("mxfp4", 32, _checked(self.layout, BlockLayout))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NVFP4(_Quantizer):
    """float4_e2m1fn with a float8 scale for every 16 columns, under one given scale."""

    scale: ArrayLike
    layout: BlockLayout = dataclasses.field(default="linear", metadata=_STATIC)

    @property
    def format(self) -> Format:
        return Format("nvfp4", 16, _checked(self.layout, BlockLayout))


Quant = FP8 | DynamicFP8 | DynamicInt8 | MXFP8 | MXFP4 | NVFP4
