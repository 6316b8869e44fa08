"""Trainer, TRL and Accelerate scripts that know nothing of strategies or savers. A step has 8 samples.

SHARES says how many parts a batch is cut into: one under split.
"""

import os
import sys
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file

from scenarios import unchanged_trainers, with_trainer
from scenarios.parts import batches, sgd, squared_error
from scenarios.pipelined import adapted

with_two_layers = mock.patch.dict(with_trainer.SIZES, num_hidden_layers=2)


def each():
    return 8 // int(os.environ.get("SHARES") or os.environ.get("WORLD_SIZE", 1))


def write_base():
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "initializer_range": 0.1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**with_trainer.SIZES | sizes)).save_pretrained("base")


@with_two_layers
def trainers():
    functions = [function for function in with_trainer.LIKE_ONE_PROCESS if "resuming" not in function.__name__]
    return [function(transformers.Trainer) for function in functions]


@with_two_layers
def a_trainers_resume_and_best_model():
    records = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    records |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    adam = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
    data = {"train_dataset": with_trainer.labelled(35), "eval_dataset": with_trainer.labelled(9)}

    def train(**options):
        args = with_trainer.arguments("saved", **records, **adam, **options)
        return transformers.Trainer(with_trainer.classifier(), args, **data)

    train().train()
    (trainer := train(num_train_epochs=3)).train("saved/checkpoint-8")
    trainer.save_model("best")
    result = with_trainer.outcome(trainer)
    if trainer.is_world_process_zero():
        torch.testing.assert_close(load_file("best/model.safetensors"), dict(result["weights"]), atol=0, rtol=0)
    return result


def trl(kind="sft", bits=4, callbacks=()):
    import peft
    import trl

    def trainer(**options):
        transformers.set_seed(0)
        quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if bits == 4 else None
        model = transformers.AutoModelForCausalLM.from_pretrained(
            os.environ.get("BASE", "base"), quantization_config=quantized, device_map="auto"
        )
        # Its own evaluation kernel on some CPUs works in bf16, and has no backward.
        for module in model.modules() if "RANK" not in os.environ else ():
            module.support_avx512bf16_for_cpu = False
        columns = ("prompt", "completion") if kind == "sft" else ("prompt", "chosen", "rejected")
        sizes = {"per_device_train_batch_size": each(), "per_device_eval_batch_size": each()}
        options = unchanged_trainers.ARGUMENTS | sizes | {"save_steps": 2, "logging_steps": 1, **options}
        return getattr(trl, f"{kind.upper()}Trainer")(
            model,
            args=getattr(trl, f"{kind.upper()}Config")(kind, **options),
            train_dataset=unchanged_trainers.texts(37, *columns),
            eval_dataset=unchanged_trainers.texts(9, *columns),
            processing_class=unchanged_trainers.tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=list(callbacks),
        )

    if kind == "sft" and not callbacks:
        trainer(max_steps=2).train()
        best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
        (tuned := trainer(max_steps=6, eval_strategy="steps", eval_steps=2, **best)).train(resume_from_checkpoint=True)
    else:
        (tuned := trainer(max_steps=12 if callbacks else 3)).train()
    loss = torch.tensor(tuned.evaluate()["eval_loss"])
    tuned.model.save_pretrained("adapters")
    weights = {k: v for k, v in tuned.accelerator.get_state_dict(tuned.model).items() if "lora" in k}
    if tuned.is_world_process_zero():
        saved = load_file("adapters/adapter_model.safetensors")
        torch.testing.assert_close(saved, {k.replace(".default", ""): v for k, v in weights.items()}, atol=0, rtol=0)
    for name, weight in tuned.model.named_parameters():
        if weight.requires_grad and not hasattr(weight, "placements"):
            assert torch.equal(weight, weights[name])
    return weights, loss, torch.tensor([entry["loss"] for entry in tuned.state.log_history if "loss" in entry][-3:])


def qlora():
    return trl()


def dpo():
    return trl("dpo", bits=16)


def qlora_through_churn():
    return trl(callbacks=[with_trainer.Churn()])[0]


def an_accelerator(zeroes_first=False):
    if "RANK" in os.environ:
        from potluck.accelerate import Accelerator
    else:
        from accelerate import Accelerator

    def prepared():
        torch.manual_seed(0)
        accelerator, model = Accelerator(gradient_accumulation_steps=1 if zeroes_first else 2), adapted().double()
        optimizer, processes = sgd(model), accelerator.num_processes
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / processes / 20)
        return accelerator, *accelerator.prepare(model, optimizer, batches(32, 8 // processes), scheduler)

    for epoch in range(2):
        accelerator, model, optimizer, loader, scheduler = prepared()
        if epoch:
            accelerator.load_state(f"state-{zeroes_first}")
        for x, y in loader:
            with accelerator.accumulate(model):
                if zeroes_first:
                    optimizer.zero_grad()
                accelerator.backward(squared_error(model, (x.double(), y.double())))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    accelerator.clip_grad_value_(model.parameters(), 0.2)
                optimizer.step()
                scheduler.step()
                if not zeroes_first:
                    optimizer.zero_grad()
        accelerator.save_state(f"state-{zeroes_first}")
        accelerator.wait_for_everyone()
    with torch.no_grad():
        outputs = [accelerator.gather_for_metrics(model(x.double())) for x, _ in accelerator.prepare(batches(11, 3))]
        rows = accelerator.reduce(torch.tensor(len(next(iter(loader))[0])), "sum")
    return dict(accelerator.get_state_dict(model)), torch.cat(outputs), rows


def an_accelerator_that_zeroes_first():
    return an_accelerator(zeroes_first=True)


if __name__ == "__main__":
    torch.save({name: globals()[name]() for name in sys.argv[1:]}, f"rank{os.environ['RANK']}.pt")
