import copy

import torch
from torch import nn

from internal_metrics.integrations.autoattach.models import find_model, parameters_of
from tests.toys import Nano


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


def trained(*modules):
    return parameters_of(torch.optim.SGD([parameter for module in modules for parameter in module.parameters()]))


def test_any_part_leads_to_the_whole_model_and_no_copy_does():
    model = Nano()
    average, listed = copy.deepcopy(model), nn.ModuleList([model, Nano()])
    for called in (model, model.transformer.wte, None):
        assert find_model(called, trained(model.lm_head)) is model
    assert find_model(average, trained(model)) is find_model(listed[1], trained(model)) is None


def test_a_teacher_is_left_out_and_a_frozen_part_is_not():
    for frozen in ({"teacher": nn.Sequential(Nano(layers=4))}, {"other": Nano()}):
        both = Holder(student=Nano(), projection=nn.Linear(4, 4), **frozen)
        assert find_model(both, trained(both.student, both.projection)) is both.student
    whole = Holder(tower=nn.Sequential(Nano()), language=Nano())
    assert find_model(whole.language, trained(whole.language)) is whole


def test_a_small_trained_helper_is_passed_over():
    model, helper = Nano(), nn.Linear(2, 2)
    assert find_model(helper, trained(model, helper)) is None
    assert find_model(helper, trained(helper)) is helper
