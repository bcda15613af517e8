"""`rms_norm`."""

from typing import Unpack

from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._epilogue import Options, shows_options
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._call._source import Input
from jax_custom_ar._rules._dispatch import dispatch


@shows_options
def rms_norm(x: Input, **options: Unpack[Options]) -> NormOutput:
    """`all_reduce_rms_norm` without the sum over ranks, for use under plain `jit`.

    Sharded rows stay on their devices, on automatic and on explicit mesh axes.
    """
    call, operands = Call.read(x, None, options)
    return norm_output(dispatch(call, operands), operands["x"])
