"""python -m tests.install: an sdist, its wheel on the oldest and newest JAX, and a git URL.

It needs a package index and Python 3.12 or later, whose one wheel serves every supported JAX.
The git URL installs what has been committed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
OLDEST_JAX = ("jax==0.10.2", "jaxlib==0.10.2")
# What the extras add to JAX's plugins, which are too large to install here.
NVRTC = {
    13: ("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14"),
    12: ("cuda-bindings<13", "nvidia-cuda-nvrtc-cu12>=12.9"),
}


def run(*command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=folder, env=inherited | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"$ {' '.join(map(str, command))}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def newer_python(folder):
    if sys.version_info >= (3, 12):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in ("3.12", "3.13", "3.14"):
        places = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
        for python in filter(None, places):
            if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return python
    if not shutil.which("micromamba"):
        sys.exit("this needs Python 3.12 or later on PATH, or micromamba to install one")
    run("micromamba", "create", "-yp", "python", "-c", "conda-forge", "python=3.12", folder=folder)
    return folder / "python/bin/python"


class Environment:
    def __init__(self, python, folder, name):
        self.folder, self.python = folder, folder / name / "bin/python"
        run(python, "-m", "venv", name, folder=folder)

    def __call__(self, *arguments, **variables):
        return run(self.python, *arguments, folder=self.folder, **variables)

    def install(self, *requirements, **variables):
        self("-m", "pip", "install", "--no-compile", *requirements, **variables)

    def demo(self, label):
        shown = self("-m", "jax_custom_ar", "demo")
        assert "nvfp4" in shown.lower(), shown
        version = self("-c", "import jax; print(jax.__version__)").strip()
        print(f"{label}, JAX {version}: the demo ran", flush=True)


def main(folder):
    python = newer_python(folder)
    user = Environment(python, folder, "wheel")
    user.install("build")
    # `build` makes the sdist, and the wheel from that.
    user("-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = (folder / "dist").glob("*-abi3-*.whl")
    for requirements in ((wheel, *OLDEST_JAX), ("--upgrade", "jax", "jaxlib")):
        user.install(*requirements)
        user(HERE / "reach_handler.py")
        user.demo("the sdist's wheel")
    for cuda, packages in NVRTC.items():
        user.install(*packages)
        assert user(HERE / "compile_a_call.py").startswith(f"NVRTC {cuda}.")
        user("-m", "pip", "uninstall", "--yes", "nvidia-cuda-nvrtc")
        print(f"the wheel's kernels compile with CUDA {cuda}", flush=True)
    user("-c", "import importlib.resources as r; (r.files('jax_custom_ar') / 'py.typed').stat()")

    laptop = Environment(sys.executable, folder, "git")
    laptop.install(f"git+{ROOT.as_uri()}", JAX_CUSTOM_AR_NO_CUDA="1", CC="false", CXX="false")
    laptop("-c", "from jax_custom_ar._base import _native; assert _native.module is None")
    laptop.demo("a git URL with no compiler")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
