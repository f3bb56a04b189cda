"""Scripts that use a trainer, each run as it is and with our callback for reference."""

import importlib
import json
import shlex
import sys
from pathlib import Path

import torch
import transformers

import internal_metrics
from tests.autoattach.support import CONFIG, run_forked
from tests.integrations import data
from tests.toys import Nano, tokens

SFT = shlex.split(
    "--model_name_or_path model --dataset_name data --output_dir out --max_steps 3 --per_device_train_batch_size 2 "
    "--gradient_accumulation_steps 2 --use_cpu true --bf16 false --report_to none --save_strategy no --logging_steps 9"
)


def callbacks(edited):
    return [internal_metrics.InternalMetricsCallback(CONFIG)] if edited else []


def subclass(edited):
    class Own(transformers.Trainer):
        def train(self):
            self.model(**data.padded([3]))  # looks like a plain loop's first step
            return super().train()

    model = data.new_model()
    optimizers = torch.optim.AdamW(model.parameters()), None
    arguments = data.arguments("out", max_steps=3, gradient_accumulation_steps=2)
    Own(model, arguments, train_dataset=data.examples(), callbacks=callbacks(edited), optimizers=optimizers).train()


def resumed(edited):
    data.trainer("out", *callbacks(edited), max_steps=2, save_strategy="steps", save_steps=2).train()
    data.trainer("out", *callbacks(edited), max_steps=5).train(resume_from_checkpoint=True)


def own_monitor_comes_late(edited):
    class Late(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                internal_metrics.Monitor(model).close()

    data.trainer("out", Late(), max_steps=3).train()


def read_only(edited):
    Path("out").mkdir()
    Path("out/internal_metrics").touch()
    data.trainer("out", max_steps=1).train()


def lightning(edited, package="lightning.pytorch"):
    library = importlib.import_module("lightning.pytorch" if edited else package)

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Nano()

        def training_step(self, ids):
            return self.model(ids).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def configure_callbacks(self):
            return [importlib.import_module("internal_metrics.lightning").InternalMetricsCallback(CONFIG)] * edited

    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = library.Trainer(max_steps=3, accumulate_grad_batches=2, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(tokens(rows=16), batch_size=2))


def pytorch_lightning(edited):
    lightning(edited, "pytorch_lightning")


def sft(edited):
    """Leaves a model and a dataset for `trl sft`, and the records of its script with the callback added."""
    if not edited:
        return
    import trl
    from trl.scripts import sft

    from tests.integrations.test_trl import tokenizer

    data.new_model().save_pretrained("model")
    tokenizer().save_pretrained("model")
    Path("data").mkdir()
    rows = ({"text": " ".join(map(str, range(5 + n, 9 + n + n % 5)))} for n in range(16))
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train = trl.SFTTrainer.train
    trl.SFTTrainer.train = lambda self, **options: (self.add_callback(*callbacks(edited)), train(self, **options))[1]
    sft.main(*sft.make_parser().parse_args_and_config(SFT))


if __name__ == "__main__":
    importlib.import_module("lightning")
    data.new_model()
    run_forked(lambda name, edited: globals()[name](edited), sys.argv[1:])
