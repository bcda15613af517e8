"""The documented arithmetic and its tolerances in NumPy. It shares no code with the library."""

import ml_dtypes
import numpy as np

BF16, F16, F32 = (np.dtype(t) for t in (ml_dtypes.bfloat16, np.float16, np.float32))
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
WIRE_BLOCK = 128
# A float32 quotient this close to the midpoint of two codes counts as a tie.
_TIE = 2.0**-22


def f32(values):
    return np.asarray(values).astype(np.float32)


def f64(values):
    return f32(values).astype(np.float64)


def bits(values):
    return np.ascontiguousarray(values).view(f"u{values.dtype.itemsize}")


def _require(good, label, got, want):
    if not good.all():
        wrong = np.argwhere(~good)
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{label}: {len(wrong)} of {good.size} values are wrong, from {first} to "
            f"{tuple(wrong[-1].tolist())}; the first is {got[first]}, not {want[first]}"
        )


def assert_type(label, got, shape, dtype):
    assert (got.shape, got.dtype) == (tuple(shape), dtype), f"{label} has the wrong type"


def assert_between(label, got, low, high):
    """NaN is expected exactly where the bounds are NaN."""
    got, low, high = np.broadcast_arrays(f64(got), low, high)
    good = ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(low))
    _require(good, label, got, np.stack([low, high], axis=-1))


def assert_equal(label, got, want):
    """Bit for bit, but for the sign of a zero and a NaN's payload."""
    assert_type(label, got, want.shape, want.dtype)
    got, want = f32(got), f32(want)
    _require((got == want) | (np.isnan(got) & np.isnan(want)), label, got, want)


def same_on_all_ranks(label, copies):
    """The one value that all of `copies` hold."""
    first = np.broadcast_to(copies[:1], copies.shape)
    _require(bits(copies) == bits(first), f"{label} of [rank, ...] against rank 0", copies, first)
    return copies[0]


def ordered_sum(parts):
    """The float32 sum over the first axis, left to right."""
    total = np.zeros(parts.shape[1:], np.float32)
    for part in parts:
        total = total + f32(part)
    return total


def expert_sum(outputs, weights, count=None, shared=None):
    count = len(outputs) if count is None else count
    total = ordered_sum(f32(weights[:count, :, None]) * f32(outputs[:count]))
    return (total if shared is None else total + f32(shared)).astype(outputs.dtype)


def expert_gather(outputs, indices, weights=None, shared=None):
    total = np.zeros((len(indices), outputs.shape[1]), np.float32)
    for (row, slot), index in np.ndenumerate(indices):
        if 0 <= index < len(outputs):
            total[row] += f32(1 if weights is None else weights[row, slot]) * f32(outputs[index])
    return (total if shared is None else total + f32(shared)).astype(outputs.dtype)


def add(a, b, dtype):
    return a if b is None else (f32(a) + f32(b)).astype(dtype)


def norm_bounds(v, weight, dtype, eps=1e-6, weight_offset=0.0, round_before_weight=False):
    """The least and greatest `N(v, weight)` allowed, around the norm evaluated in float64."""
    v = f64(v)
    with np.errstate(invalid="ignore"):
        exact = v / np.sqrt(np.mean(v * v, axis=-1, keepdims=True) + eps)
    if weight is not None:
        exact = exact * (weight_offset + f64(weight))
    if dtype == F32:
        allowed = 1e-6 * np.abs(exact)
    else:
        info = ml_dtypes.finfo(dtype)
        exponent = np.frexp(np.maximum(np.abs(exact), float(info.tiny)))[1] - 1
        allowed = np.ldexp(2.0 if round_before_weight else 1.0, exponent - info.nmant)
    return exact - allowed, exact + allowed


def _inward(low, high, dtype):
    """The least and greatest values of `dtype` in an interval."""
    a, b, infinity = low.astype(dtype), high.astype(dtype), np.array(np.inf, dtype)
    return (
        np.where(f64(a) < low, np.nextafter(a, infinity), a),
        np.where(f64(b) > high, np.nextafter(b, -infinity), b),
    )


def check_residual(z, s, bias=None, pre_weight=None, residual=None, **norm_options):
    """Checks `out.residual` against the rounded sum `s`."""
    kept = s.dtype if residual is None else residual.dtype
    s = add(s, bias, s.dtype)
    if pre_weight is None:
        assert_equal("residual", z, add(s, residual, kept))
        return
    assert_type("residual", z, s.shape, kept)
    ends = _inward(*norm_bounds(s, pre_weight, s.dtype, **norm_options), s.dtype)
    assert_between("residual", z, *(f64(add(end, residual, kept)) for end in ends))


def check_norm(y, z, weight, dtype, **norm_options):
    assert_type("norm", y, z.shape, dtype)
    assert_between("norm", y, *norm_bounds(z, weight, dtype, **norm_options))


def encode(values, dtype):
    """Saturates, and rounds to nearest even."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(f32(values), -largest, largest).astype(dtype)


def _check_codes(label, got, quotients, dtype):
    assert_type(label, got, quotients.shape, dtype)
    a, b = (f64(encode(f64(quotients) * (1 + nudge), dtype)) for nudge in (-_TIE, _TIE))
    assert_between(label, got, np.minimum(a, b), np.maximum(a, b))


def block_max(y, block):
    return np.maximum.reduceat(np.abs(f32(y)), np.arange(0, y.shape[-1], block), axis=-1)


def per_column(scales, block, columns):
    return np.repeat(f32(scales), block, axis=-1)[..., :columns]


def _divide(a, b):
    """`a / b`, or 0 where `b` is."""
    a, b = np.broadcast_arrays(f32(a), f32(b))
    return np.divide(a, b, out=np.zeros(a.shape, np.float32), where=b != 0)


def unswizzle(flat, rows, blocks):
    """The `[rows, blocks]` scales in a swizzled array, whose padding must be zero bytes."""
    across = -(-blocks // 4)
    assert flat.shape == (-(-rows // 128) * 128 * across * 4,), "scales has the wrong length"
    i, j = np.indices((rows, blocks))
    at = (i // 128) * across * 512 + (j // 4) * 512 + (i % 32) * 16 + (i % 128 // 32) * 4 + j % 4
    padding = bits(flat).copy()
    padding[at] = 0
    _require(padding == 0, "the padding of scales", padding, np.zeros_like(padding))
    return flat[at]


def check_quant(spec, y, quant, scales):
    """Checks a call's `quant` and `scales` against its own rounded, finite norm `y`."""
    kind, columns, y = type(spec).__name__, y.shape[-1], f32(y)
    if kind == "FP8":
        assert scales is None
        _check_codes("quant", quant, y * (f32(1) / f32(spec.scale)), E4M3)
        return
    block = {"MXFP8": 32, "NVFP4": 16}.get(kind) or spec.block or columns
    amax = block_max(y, block)
    if getattr(spec, "layout", "linear") == "swizzled":
        scales = unswizzle(scales, y.size // columns, amax.shape[-1]).reshape(amax.shape)
    assert np.isfinite(f32(scales)).all(), "a scale is not finite"
    spread = per_column(scales, block, columns)
    if kind == "NVFP4":
        gain = f32(1) / f32(spec.scale)
        _check_codes("scales", scales, (gain * amax) / f32(6), E4M3)
        _check_codes("quant", quant, y * _divide(gain, spread), E2M1)
        return
    want = amax / f32(448)
    if kind == "MXFP8":
        fraction, exponent = np.frexp(want)
        want = np.ldexp(f32(1), np.maximum(exponent - (fraction == 0.5), -127)).astype(E8M0)
    assert_type("scales", scales, amax.shape, want.dtype)
    assert_equal("scales", scales, np.where(amax == 0, scales, want))
    _check_codes("quant", quant, _divide(y, spread), E4M3)


def _over_the_wire(values):
    scales = per_column(block_max(values, WIRE_BLOCK) / f32(448), WIRE_BLOCK, values.shape[-1])
    return f32(encode(_divide(values, scales), E4M3)) * scales


def fp8_wire_sum(parts, islands=(), gathered=True):
    """`fp8_wire`'s float32 sum: the parts, each island's sum and a gathered total are quantised."""
    parts = _over_the_wire(parts)
    if islands:
        parts = _over_the_wire(np.stack([ordered_sum(parts[list(ranks)]) for ranks in islands]))
    total = ordered_sum(parts)
    return _over_the_wire(total) if gathered else total


def split_rows(r, world):
    """Every rank's share of the rows of `r`, as `[world, ceil(m / world), h]`."""
    rows = r.reshape(-1, r.shape[-1])
    padding = np.zeros((-len(rows) % world, rows.shape[1]), r.dtype)
    return np.concatenate([rows, padding]).reshape(world, -(-len(rows) // world), rows.shape[1])


def relative_error(got, want):
    return np.linalg.norm(f64(got) - f64(want)) / np.linalg.norm(f64(want))
