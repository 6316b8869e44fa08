"""Scripts for Trainer and its subclasses, with no Potluck in them. A batch has 8 samples on any ranks."""

import os
import random
import signal
import sys

import torch
import transformers
from datasets import Dataset, DatasetDict
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from scenarios import with_trainer
from scenarios.with_trainer import SIZES, Churn

WORDS = ["<pad>", "<eos>", *"abcdefghij"]
RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
# Not Adam, which would hide a gradient of the wrong size.
ARGUMENTS = {"optim": "sgd", "learning_rate": 0.2, "per_device_train_batch_size": 8 // RANKS, "use_cpu": True}
ARGUMENTS |= {"per_device_eval_batch_size": 8 // RANKS, "report_to": "none", "disable_tqdm": True, "bf16": False}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", model_max_length=32
    )


def texts(count, *columns):
    draw = random.Random(count)
    rows = [[draw.choices(WORDS[2:], k=draw.randint(2, 5)) for _ in columns] for _ in range(count)]
    return Dataset.from_list(
        [{name: " " + " ".join(words) for name, words in zip(columns, row, strict=True)} for row in rows]
    )


def tuned(Trainer, Config, data, callbacks=(), resumes=None, **changes):
    from peft import LoraConfig

    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.3))
    args = Config("tuned", **ARGUMENTS, gradient_accumulation_steps=2, save_strategy="no", **changes)
    lora = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    others = {"processing_class": tokenizer(), "peft_config": lora, "callbacks": list(callbacks)}
    trainer = Trainer(model, args=args, train_dataset=data, **others)
    trainer.train(resume_from_checkpoint=resumes)
    return {name: weight.detach() for name, weight in trainer.model.named_parameters() if weight.requires_grad}


def sft(callbacks=(), resumes=None):
    """12 steps. An epoch's last batch has one sample."""
    from trl import SFTConfig, SFTTrainer

    return tuned(SFTTrainer, SFTConfig, texts(57, "prompt", "completion"), callbacks, resumes, num_train_epochs=3)


def sft_through_churn():
    return sft([Churn()])


def sft_interrupted():
    class Press(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4 and RANK == 0:
                signal.raise_signal(signal.SIGINT)

    return sft([Press()])


def sft_resumed():
    return sft(resumes=True)


def dpo():
    from trl import DPOConfig, DPOTrainer

    return tuned(DPOTrainer, DPOConfig, texts(21, "prompt", "chosen", "rejected"), num_train_epochs=1)


def the_best_model():
    return with_trainer.resuming_and_the_best_model(transformers.Trainer)["weights"]


def a_subclass_with_its_own_step():
    class Own(transformers.Trainer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            # As a search for hyperparameters does.
            self.create_accelerator_and_postprocess()

        def training_step(self, model, inputs, _):
            self.accelerator.backward(loss := model(**self._prepare_inputs(inputs)).loss)
            return loss.detach()

    return with_trainer.uneven_batches_with_accumulation_and_evaluation(Own)["weights"]


def embedded(make_loss, data, **changes):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    transformers.set_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    folder = f"bert-{RANK}"
    bert = transformers.BertModel(transformers.BertConfig(**SIZES, **no_dropout, initializer_range=0.3))
    # The model's save_pretrained writes only on rank 0.
    bert.config.save_pretrained(folder)
    save_file(bert.state_dict(), f"{folder}/model.safetensors")
    tokenizer().save_pretrained(folder)
    model = library.SentenceTransformer(folder, device="cpu")
    args = library.SentenceTransformerTrainingArguments(
        "embedded", **ARGUMENTS | {"learning_rate": 0.05}, num_train_epochs=1, save_strategy="no", **changes
    )
    loss = make_loss(losses, model)
    library.SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss).train()
    return model.state_dict()


def in_batch_negatives():
    """The last batch has one sample."""
    return embedded(lambda losses, model: losses.MultipleNegativesRankingLoss(model), texts(25, "anchor", "positive"))


def gathered_by_the_library_and_nested():
    def loss(losses, model):
        inner = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
        return losses.MatryoshkaLoss(model, inner, [8, 4])

    data = DatasetDict(pairs=texts(19, "anchor", "positive"), triplets=texts(13, "anchor", "positive", "negative"))
    return embedded(loss, data, batch_sampler="no_duplicates")


def cached_negatives():
    def loss(losses, model):
        return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)

    return embedded(loss, texts(25, "anchor", "positive"), gradient_accumulation_steps=2)


if __name__ == "__main__":
    torch.save({name: globals()[name]() for name in sys.argv[1:]}, f"rank{RANK}.pt")
