"""Jobs with Transformers' Trainer in which a callback acts on one process. Usage: with_trainer.py NAME [healthy]"""

import torch
from forking import HEALTHY, NAME, launch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, features, labels):
        return {"loss": (super().forward(features) - labels).square().mean()}


class Meddler(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 9 and (state.is_world_process_zero or HEALTHY):
            setattr(control, NAME, True)


def main(rank):
    samples = [{"features": torch.randn(4), "labels": torch.randn(1)} for _ in range(240)]
    settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments("out", max_steps=16, per_device_train_batch_size=4, **settings)
    trainer = Trainer(Model(4, 1), arguments, train_dataset=samples, eval_dataset=samples[:48], callbacks=[Meddler()])
    trainer.train()  # <- should_evaluate, should_log, should_training_stop
    trainer.accelerator.wait_for_everyone()  # <- should_training_stop


launch(main)
