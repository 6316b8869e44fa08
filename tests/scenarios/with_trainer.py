"""Uses of Hugging Face's Trainer, as functions of the Trainer class. A step has 8 samples on any number of ranks."""

import os
import random
import sys
from pathlib import Path

import torch
import transformers
from support import churn
from torch.utils.data import IterableDataset

SIZES = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


class Churn(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        churn.after_step(state.global_step)


def arguments(folder="out", **changes):
    each = 8 // int(os.environ.get("SHARES") or os.environ.get("WORLD_SIZE", 1))
    batches = {"per_device_train_batch_size": each, "per_device_eval_batch_size": each, "num_train_epochs": 2}
    # Not Adam, which would hide a gradient of the wrong size.
    training = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.8, "dataloader_pin_memory": False}
    records = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    return transformers.TrainingArguments(folder, **batches | training | records | changes)


def classifier():
    transformers.set_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_labels=3, initializer_range=0.3, **SIZES, **no_dropout)
    return transformers.BertForSequenceClassification(config)


def labelled(count):
    draw = random.Random(count)
    return [{"input_ids": [1 + n % 3, *draw.choices(range(4, 12), k=3)], "labels": n % 3} for n in range(count)]


def outcome(trainer, **others):
    logs = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
    return {"weights": trainer.accelerator.get_state_dict(trainer.model), "logs": torch.tensor(logs), **others}


def even_batches(Trainer):
    """For the stock Trainer too. Not with BERT, whose loss it multiplies by the number of ranks."""
    return tokens_of_unequal_number(Trainer, 32, hidden_texts=False)


def uneven_batches_with_accumulation_and_evaluation(Trainer):
    """The last batch has 3 samples, so one rank gets a filler."""
    trainer = Trainer(classifier(), arguments(gradient_accumulation_steps=2), train_dataset=labelled(43))
    trainer.train()
    predicted = trainer.predict(labelled(19))
    return outcome(
        trainer, logits=torch.tensor(predicted.predictions), loss=torch.tensor(predicted.metrics["test_loss"])
    )


def tokens_of_unequal_number(Trainer, count=27, hidden_texts=True):
    transformers.set_seed(0)
    model, draw, data = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), random.Random(0), []
    for number in range(count):
        text, hidden = draw.choices(range(12), k=6), 6 if hidden_texts and number % 3 else draw.randrange(5)
        data.append({"input_ids": text, "labels": [-100] * hidden + text[hidden:]})
    trainer = Trainer(model, arguments(gradient_accumulation_steps=2), train_dataset=data)
    trainer.train()
    return outcome(trainer)


def a_stream_and_a_new_model_for_each_training(Trainer):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(labelled(21))

    trainer = Trainer(None, arguments(max_steps=5), train_dataset=Stream(), model_init=classifier)
    trainer.train()
    trainer.train()
    return outcome(trainer)


def resuming_and_the_best_model(Trainer):
    records = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    # The worst, in fact, so that it is not the last.
    records |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    data = {"train_dataset": labelled(35), "eval_dataset": labelled(9)}
    Trainer(classifier(), arguments("saved", **records), **data, callbacks=[Stop()]).train()
    trainer = Trainer(classifier(), arguments("saved", **records), **data)
    if Trainer is not transformers.Trainer:
        Path("saved/checkpoint-99").mkdir(exist_ok=True, parents=True)
    trainer.train(resume_from_checkpoint=True)
    return outcome(trainer)


def grouped_by_length_and_resumed(Trainer):
    """In the second epoch. The stock Trainer's order depends on the ranks, so it is compared with a run in one go."""
    options = {"train_sampling_strategy": "group_by_length", "save_strategy": "steps", "save_steps": 7}
    trainers = [Trainer(classifier(), arguments("grouped", **options), train_dataset=labelled(35)) for _ in range(2)]
    trainers[0].train()
    trainers[1].train("grouped/checkpoint-7")
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), atol=1e-6, rtol=0)


def through_churn(Trainer):
    """An earlier training that ended within an epoch must not go on when the script starts again."""
    (first := Trainer(classifier(), arguments(max_steps=2), train_dataset=labelled(59))).train()
    args = arguments(
        gradient_accumulation_steps=2, num_train_epochs=3, optim="adamw_torch", learning_rate=0.01, adam_epsilon=1e-3
    )
    trainer = Trainer(classifier(), args, train_dataset=labelled(59), callbacks=[Churn()])
    trainer.train()
    return first.model.state_dict(), trainer.model.state_dict()


def regrouping(Trainer):
    args = arguments(
        gradient_accumulation_steps=2, num_train_epochs=4, optim="adamw_torch", learning_rate=0.01, adam_epsilon=1e-3
    )
    trainer = Trainer(classifier(), args, train_dataset=labelled(59), callbacks=[Churn()])
    trainer.train()
    return trainer.model.state_dict(), trainer.evaluate(labelled(13))["eval_loss"]


def learning(Trainer, sync):
    Path("potluck.toml").write_text(f'sync = "{sync}"')
    args = arguments(optim="adamw_torch", learning_rate=0.02, num_train_epochs=6, gradient_accumulation_steps=2)
    trainer = Trainer(classifier(), args, train_dataset=labelled(61))
    trainer.train()
    method = trainer.accelerator._runtime.reducer.method.name
    return method, trainer.evaluate(labelled(30))["eval_loss"], trainer.model.state_dict()


LIKE_ONE_PROCESS = [
    uneven_batches_with_accumulation_and_evaluation,
    tokens_of_unequal_number,
    a_stream_and_a_new_model_for_each_training,
    resuming_and_the_best_model,
]


def main(task):
    results, churning = {}, {"through_churn": through_churn, "regrouping": regrouping}
    if task not in churning:
        results["unchanged"] = even_batches(transformers.Trainer)
    from potluck.transformers import Trainer

    if task in churning:
        results[task] = churning[task](Trainer)
    else:
        Path("potluck.toml").write_text('sync = "exact"')
        results |= {function.__name__: function(Trainer) for function in LIKE_ONE_PROCESS}
    if task == "pool":
        grouped_by_length_and_resumed(Trainer)
        results |= {sync: learning(Trainer, sync) for sync in ("compressed", "local", "auto")}
    if task == "virtual":
        results["fp16"] = Trainer(classifier(), arguments(fp16=True)).accelerator.mixed_precision
    torch.save(results, f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
