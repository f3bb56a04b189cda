import json

import torch

from internal_metrics import Monitor

from ..toys import BareMoe, Nano, tokens

GATE = "transformer.h.0.mlp.gate"


def test_the_total_is_of_the_sampled_steps_across_a_resume():
    model, chosen, state = Nano(layers=1, mlp=BareMoe), [], {"step": 0}
    model.get_submodule(GATE).register_forward_hook(lambda _, args, out: chosen.append(out.double().topk(2).indices))
    for steps in (range(1, 5), range(5, 10)):
        with Monitor(model, preset="light", interval=3, strict=True) as monitor:
            monitor.load_state_dict(state)
            for step in steps:
                with monitor.step():
                    model(tokens(seed=step))
            state = json.loads(json.dumps(monitor.state_dict()))
    expected = torch.cat([chosen[step - 1] for step in (1, 3, 5, 6, 9)]).flatten().bincount(minlength=4)
    assert monitor.latest()["vectors"][f"expert_load_total/{GATE}"] == expected.tolist()
    assert f"expert_rank_imbalance/{GATE}" not in monitor.coverage()
