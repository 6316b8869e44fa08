"""Hugging Face's Trainer teaches a tiny BERT which word comes most often. Only the import is Potluck's."""

import os
import random

from transformers import BertConfig, BertForSequenceClassification, TrainingArguments, set_seed

from potluck.transformers import Trainer

set_seed(0)
texts = [[label] * 5 + random.choices(range(4), k=3) for label in random.choices(range(4), k=403)]
data = [{"input_ids": [1 + word for word in random.sample(text, 8)], "labels": text[0]} for text in texts]
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = BertForSequenceClassification(BertConfig(vocab_size=5, num_labels=4, **sizes, **no_dropout))

args = TrainingArguments(
    "trainer-output",
    # A step has 32 samples on any number of devices, so that the results can be compared.
    per_device_train_batch_size=32 // int(os.environ.get("WORLD_SIZE", 1)),
    num_train_epochs=6,
    learning_rate=5e-3,
    disable_tqdm=True,
    dataloader_pin_memory=False,
)


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(1) == evaluation.label_ids).mean()}


trainer = Trainer(model, args, train_dataset=data, eval_dataset=data, compute_metrics=accuracy)
trainer.train()
metrics = trainer.evaluate()
if trainer.is_world_process_zero():
    print(f"loss={metrics['eval_loss']:.6f} accuracy={metrics['eval_accuracy']:.4f}")
