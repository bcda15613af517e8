"""What a measurement ran on."""

import platform

import jax
import jaxlib

import jax_custom_ar as car


def driver_version() -> str | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def describe() -> dict[str, str | int | None]:
    device = jax.local_devices()[0]
    return {
        "card": device.device_kind,
        "platform": device.platform,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "driver": driver_version(),
        "jax_custom_ar": car.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "python": platform.python_version(),
    }
