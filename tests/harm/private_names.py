"""Remove each private name of torch's that we use, in turn, and train. Run it as a script."""

import ast
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import re
import sys
import warnings
from pathlib import Path

import torch
import torch._dynamo
import torch._functorch.partitioners
import torch._inductor.ir

from ..toys import BareMoe, Nano, tokens

COMPAT = Path(__file__).parents[2] / "internal_metrics" / "compat"


def names():
    """Those that are looked up by name, patched, imported, or spelled out."""
    found = set()
    for path in COMPAT.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and re.fullmatch(r"torch[\w.]*:[\w.]+", str(node.value)):
                found.add(node.value.replace(":", "."))
            elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch(\.\w+)+", ast.unparse(node)):
                found.add(ast.unparse(node))
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                found.update(f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Tuple) and path.name == "patches.py":
                owner, functions = (str(getattr(each, "value", "")) for each in [*node.elts, None, None][:2])
                found.update(f"{owner.replace(':', '.')}.{name}" for name in functions.split() if "torch." in owner)
    return sorted(name for name in found if re.search(r"\._[a-zA-Z]", name) and "__" not in name and exists(name))


def exists(name):
    try:
        return not isinstance(pkgutil.resolve_name(name), type(sys))
    except (ImportError, AttributeError):
        return False


def train(monitor_class, compiled):
    model = Nano(layers=1, width=8, mlp=None if compiled else lambda width: BareMoe(width, experts=2))
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    monitor = monitor_class and monitor_class(forward, optimizer=optimizer, preset="full", interval=3)
    for seed in range(3):
        with monitor.step() if monitor else contextlib.nullcontext():
            forward(tokens(2, 4, seed)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    if monitor:
        json.dumps(monitor.state_dict())
        monitor.close()
    torch.compiler.reset()
    return [parameter.tolist() for parameter in model.parameters()], monitor and monitor.latest()


def without(name, bare):
    """Where torch itself needs the name, its own code gets it back, as a release that renames it would have it."""
    path, _, attribute = name.rpartition(".")
    owner, compiled = pkgutil.resolve_name(path), bool(re.search("_dynamo|_functorch.part|_inductor", name))
    original = vars(owner).get(attribute) if hasattr(owner, "__dict__") else None
    while original is None or not remove(owner, attribute):  # an attribute of an instance or of a C type
        path, _, attribute = path.rpartition(".")
        original = vars(owner := pkgutil.resolve_name(path)).get(attribute)
    monitor_class = importlib.import_module("internal_metrics.monitor").Monitor
    if not forked(lambda: train(None, compiled))[0]:
        setattr(owner, attribute, original)
        resolve = pkgutil.resolve_name

        def resolve_others(wanted):
            if wanted.replace(":", ".").startswith(f"{path}.{attribute}"):
                raise AttributeError(wanted)
            return resolve(wanted)

        pkgutil.resolve_name = resolve_others
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        weights, record = train(monitor_class, compiled)
    ours = [str(warning.message) for warning in said if "internal-metrics" in str(warning.message)]
    return {"same": weights == bare[compiled], "tags": sorted((record or {}).get("scalars", ())), "said": ours}


def remove(owner, attribute):
    with contextlib.suppress(TypeError, AttributeError):
        delattr(owner, attribute)
        return True
    return False


def forked(function):
    """Whether a function succeeds in a child process, and its result or its error."""

    def child():
        try:
            writing.send((True, function()))
        except BaseException as error:
            writing.send((False, repr(error)[:300]))

    reading, writing = multiprocessing.Pipe(duplex=False)
    if not (process := os.fork()):
        child()
        os._exit(0)
    writing.close()
    try:
        return reading.recv()
    except EOFError:
        return False, "it crashed"
    finally:
        os.waitpid(process, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    importlib.import_module("pydantic"), importlib.import_module("yaml")
    bare = [forked(lambda compiled=compiled: train(None, compiled)[0])[1] for compiled in (False, True)]
    assert "internal_metrics.compat" not in sys.modules
    gc.freeze()
    chosen = [name for name in names() if re.search(sys.argv[1], name)]
    Path(sys.argv[2]).write_text(json.dumps({name: forked(lambda name=name: without(name, bare)) for name in chosen}))
