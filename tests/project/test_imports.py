"""The package's modules import one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = "jax_custom_ar"
ROOT = Path(__file__).parents[2]
# A folder imports from itself and from those above it in this list.
LAYERS = (
    ("_base", "_ffi"),
    ("_planner",),
    ("_call",),
    ("_ir",),
    ("_peers",),
    ("_rules",),
    ("_api",),
    ("_fuse",),
    ("__init__", "nnx"),
    ("_measure",),
    ("_cli", "__main__"),
)
LAYER_OF = {name: index for index, layer in enumerate(LAYERS) for name in layer}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py"))
}


def imported(node):
    """The dotted names that imports under `node` mention."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def own_imports(module):
    names = imported(ast.parse(MODULES[module].read_text()))
    ours = (name for name in names if name.partition(".")[0] == PACKAGE)
    return {name if name in MODULES else name.rpartition(".")[0] for name in ours}


def layer(module):
    entry = [*module.split("."), "__init__"][1]
    assert entry in LAYER_OF, f"give {entry} a place in LAYERS"
    return LAYER_OF[entry]


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({m: own_imports(m) for m in MODULES}).static_order()
    assert set(order) == set(MODULES)


@pytest.mark.parametrize("module", MODULES)
def test_a_module_imports_no_later_layer(module):
    own = layer(module)
    assert not {other for other in own_imports(module) if layer(other) > own}


def test_only_compat_uses_private_jax():
    def is_private(name):
        top, *rest = name.split(".")
        hidden = any(part.startswith("_") and not part.startswith("__") for part in rest)
        return top in ("jax", "jaxlib") and hidden

    def mentions(path):
        tree = ast.parse(path.read_text())
        attributes = (ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute))
        return (*imported(tree), *attributes)

    users = {name for name, path in MODULES.items() if any(map(is_private, mentions(path)))}
    assert users == {f"{PACKAGE}._base._compat"}


def test_importing_starts_no_backend_and_needs_no_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys(["flax", "matplotlib", "cuda", "pynvml"]))
import jax, jax_custom_ar
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert len(jax.devices("cpu")) == 3
assert all(hasattr(jax_custom_ar, name) for name in jax_custom_ar.__all__)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
