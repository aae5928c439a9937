"""The package's layering, checked on its source without importing it."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A layer imports only from itself and from earlier layers.
LAYERS = (
    "errors", "utils", "data", "metrics", "posteriors", "scoring", "conversion", "inference",
    "attacks", "tasks", "training", "evaluation", "adapters", "migration", "__init__", "cli",
    "__main__",
)  # fmt: skip
HOST_LAYERS = {"adapters", "migration", "__init__", "cli"}
HOST_PATTERN = re.compile(
    r"yolo|ultralytics|timm|transformers|hugging[ _-]?face|insightface|iresnet|lightning"
    r"|torchvision\.models|from torchvision import .*\bmodels\b",
    re.IGNORECASE,
)
PRIVATE_API_MODULES = {"libre_plug.utils.torch_internals", "libre_plug.migration"}
PRIVATE_ATTRIBUTE_PATTERN = re.compile(
    r"_(modules|parameters|buffers|version|apply|call_impl|is_replica|is_fsdp_managed_module"
    r"|non_persistent_buffers_set|(load_from|save_to)_state_dict|orig_mod|dynamo|foreach_\w+"
    r"|(forward|backward|state_dict|load_state_dict)(_pre|_post)?_hooks\w*)"
)


def find_modules():
    """Return the source path of each module, by its installed name."""
    paths = {}
    for package, directory in ("libre_plug", "libre_plug"), ("libre_plug.adapters", "adapters"):
        for path in sorted((ROOT / directory).rglob("*.py")):
            parts = path.relative_to(ROOT / directory).with_suffix("").parts
            paths[".".join((package, *parts)).removesuffix(".__init__")] = path
    return paths


MODULES = find_modules()
SOURCES = {name: path.read_text(encoding="utf-8") for name, path in MODULES.items()}


def get_layer(module):
    return [*module.split("."), "__init__"][1]


def list_imports(source, package):
    """Yield the dotted name of every import, also within functions and `TYPE_CHECKING` blocks."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (x.value for x in node.args[:1] if isinstance(x, ast.Constant))


def find_dependencies(module, source):
    """Return the modules of this package that `source` imports."""
    package = module if MODULES[module].stem == "__init__" else module.rpartition(".")[0]
    dependencies = set()
    for name in list_imports(source, package):
        while name and name not in MODULES:
            name = name.rpartition(".")[0]
        dependencies.add(name)
    return dependencies - {"", module}


def find_private_api_uses(source):
    uses = [x for x in list_imports(source, "") if re.match(r"torch\b.*\._(?!_)", x)]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_torch = re.fullmatch(r"(torch|nn|Tensor)(\.\w+)*\._(?!_)\w+", ast.unparse(node))
            if is_torch or PRIVATE_ATTRIBUTE_PATTERN.fullmatch(node.attr):
                uses.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and PRIVATE_ATTRIBUTE_PATTERN.fullmatch(
            str(node.value)
        ):
            uses.append(node.value)
    return uses


@pytest.fixture(scope="module")
def dependencies():
    return {module: find_dependencies(module, source) for module, source in SOURCES.items()}


def test_every_module_belongs_to_a_layer():
    assert set(map(get_layer, MODULES)) == set(LAYERS)


def test_modules_import_only_from_earlier_layers(dependencies):
    violations = [
        f"{module} imports {dependency}"
        for module, imported in dependencies.items()
        for dependency in sorted(imported)
        if LAYERS.index(get_layer(dependency)) > LAYERS.index(get_layer(module))
    ]
    assert violations == []


def test_imports_have_no_cycle(dependencies):
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_core_names_no_host():
    violations = [
        f"{module}:{number}: {line.strip()}"
        for module, source in SOURCES.items()
        if get_layer(module) not in HOST_LAYERS
        for number, line in enumerate(source.splitlines(), 1)
        if HOST_PATTERN.search(line)
    ]
    assert violations == []


def test_private_torch_apis_are_confined():
    violations = [
        f"{module}: {use}"
        for module, source in SOURCES.items()
        if module not in PRIVATE_API_MODULES
        for use in find_private_api_uses(source)
    ]
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        "import libre_plug.training.refine",
        "from libre_plug.training import refine",
        "from ..training.refine import refine",
        "def run():\n    from libre_plug.training.refine import refine",
        "if TYPE_CHECKING:\n    from libre_plug.training.refine import refine",
        "importlib.import_module('libre_plug.training.refine')",
    ],
)
def test_every_form_of_import_is_detected(source):
    assert find_dependencies("libre_plug.utils.files", source) == {"libre_plug.training.refine"}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "nn.modules.conv._ConvNd",
        "model._modules",
        "vars(model)['_forward_pre_hooks']",
        "getattr(weight, '_version')",
    ],
)
def test_every_form_of_private_access_is_detected(source):
    assert find_private_api_uses(source)
