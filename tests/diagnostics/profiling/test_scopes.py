import functools
import inspect

import pytest
import torch
from torch import nn

from internal_metrics import profile, scope
from internal_metrics.compat.patching import intercept

A, B = torch.ones(2, 3), torch.ones(3, 4)


def multiply(times=1, *, extra=0):
    return [A @ B for _ in range(times + extra)]


class Base:
    def inherited(self):
        return A @ B


class Memory(Base):
    def twice(self):
        return self.inherited(), super().inherited()

    @staticmethod
    def static():
        return A @ B

    @property
    def summary(self):
        return A @ B

    def blocks(self):
        yield A @ B
        yield A @ B


def measured(target, code):
    with profile(scopes={"part": target}) as result:
        code()
    return result.components["part"].flops // 48, result.components["part"].calls


def test_with_blocks_and_decorators_nest():
    @scope("class")
    class Decorated:
        def run(self):
            return scope("function")(multiply)(2)

    with profile() as result:
        multiply()
        with scope("block"), scope("block"):
            multiply()
            Decorated().run()
    assert {name: (cost.flops, cost.calls) for name, cost in result.components.items()} == {
        "block": (144, 1),
        "class": (96, 1),
        "function": (96, 1),
    }
    assert result.flops == 192
    assert len(Decorated().run()) == 2


def test_a_class_covers_all_its_methods_but_not_its_base_class():
    memory = Memory()
    bound_earlier = memory.twice
    assert measured(Memory, lambda: (bound_earlier(), Memory.static(), memory.summary, Base().inherited())) == (4, 3)


def test_a_generator_is_in_scope_only_while_it_runs():
    assert measured(Memory, lambda: [multiply(10) for _ in Memory().blocks()])[0] == 2


def test_an_object_or_a_bound_method_leaves_other_objects_out():
    first, second = Memory(), Memory()
    assert measured(first, lambda: (first.twice(), second.twice())) == (2, 1)
    assert measured(first.twice, lambda: (first.twice(), first.inherited(), second.twice())) == (2, 1)
    layers = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5))
    assert measured(layers[0], lambda: layers(A)) == (1, 1)


def test_a_function_is_found_through_every_reference():
    registry, signature = {"f": multiply}, inspect.signature(multiply)
    partial = functools.partial(multiply, extra=2)
    assert measured(multiply, lambda: (registry["f"](), partial())) == (4, 2)
    assert measured([partial, Memory.static], lambda: (partial(), Memory.static())) == (4, 2)
    assert measured(multiply, lambda: None) == (0, 0)
    with profile(scopes={"part": multiply}):
        assert inspect.signature(multiply) == signature


def test_interceptions_end_in_any_order():
    def double(x):
        return 2 * x

    first, second = intercept(double, lambda f, x: f(x) + 1), intercept(double, lambda f, x: f(x) + 10)
    first.__enter__(), second.__enter__()
    assert double(1) == 13
    first.__exit__(None, None, None)
    assert double(1) == 12
    second.__exit__(None, None, None)
    assert (double(1), vars(double)) == (2, {})


def test_a_scope_does_not_break_a_compiled_graph():
    @scope("outer")
    def function(x):
        with scope("inner"):
            return x @ B

    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(A), A @ B)


@pytest.mark.parametrize("target", ["Memory", torch.matmul, None])
def test_a_target_that_cannot_be_scoped_is_refused(target):
    with pytest.raises(TypeError, match=r"scopes\['part'\] must be a class"):
        measured(target, multiply)


def test_a_decorator_without_a_name_is_refused():
    with pytest.raises(TypeError, match="takes a name"):
        scope(multiply)
