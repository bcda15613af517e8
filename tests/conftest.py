import os

# XLA's CPU collectives deadlock when devices outnumber the threads in its pool.
os.environ.setdefault("PJRT_NPROC", "32")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
