import difflib
import itertools
import json
import re
import runpy
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from scenarios import divided_loops, unchanged_trainers
from support.processes import EXAMPLES

pytestmark = pytest.mark.versions
WORDS = {"fruit": ["apple", "pear", "plum"], "beast": ["cat", "dog", "fox"], "tool": ["saw", "axe", "drill"]}


def test_the_twin_prints_what_the_plain_loop_prints(shell):
    plain = shell.python(EXAMPLES / "plain_loop.py")
    twin = shell.potluck("launch", "--cpu", "--virtual", 2, "--shares", "3,1", EXAMPLES / "potluck_loop.py")
    expected, actual = ([float(line.split()[-1]) for line in p.succeeds().out.splitlines()] for p in (plain, twin))
    assert len(expected) == 10
    assert actual == pytest.approx(expected, abs=2e-3)


def test_the_twin_differs_by_five_lines():
    sources = [(EXAMPLES / name).read_text().splitlines() for name in ("plain_loop.py", "potluck_loop.py")]
    assert sum(line.startswith("+ ") and line != "+ " for line in difflib.ndiff(*sources)) == 5


@pytest.fixture
def tiny_task(shell):
    """A small untrained BERT in a folder, and a CSV as Excel saves it."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *itertools.chain(*WORDS.values())]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)}).save_pretrained("tiny")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained("tiny")
    rows = [
        f"{' '.join(text)};{label}"
        for label, words in WORDS.items()
        for length in (1, 2, 3)
        for text in itertools.product(words, repeat=length)
    ]
    (shell.folder / "data.csv").write_bytes("\r\n".join(["text;label", *rows]).encode("utf-8-sig"))
    return [EXAMPLES / "finetune_text.py", "--model", "tiny", "--train", "data.csv", "--test", "data.csv"]


@pytest.mark.preloads("transformers")
def test_finetuning_in_a_pool_saves_a_model_that_opens(shell, tiny_task):
    command = *tiny_task, "--epochs", 8, "--batch", 8, "--lr", 3e-3, "--out", "out"
    host, invite = shell.host("--relay", shell.relay(), "--sync", "compressed", "--precision", "bf16", *command)
    shell.join(invite, *command).succeeds()
    assert float(re.fullmatch(r"accuracy=(\d\.\d{4})", host.succeeds().out.splitlines()[-1])[1]) > 0.95
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    inputs = transformers.AutoTokenizer.from_pretrained("out")("dog fox", return_tensors="pt")
    assert model.config.id2label[model(**inputs).logits.argmax().item()] == "beast"


@pytest.mark.preloads("transformers")
def test_finetuning_on_two_virtual_devices(shell, tiny_task):
    process = shell.potluck("launch", "--cpu", "--virtual", 2, *tiny_task, "--epochs", 8, "--batch", 8, "--lr", 3e-3)
    assert float(process.succeeds().out.rpartition("accuracy=")[2]) > 0.95


def test_the_accelerate_example_on_two_virtual_devices(shell):
    process = shell.potluck("launch", "--cpu", "--virtual", 2, EXAMPLES / "accelerate_loop.py")
    assert float(process.succeeds().out.rpartition("accuracy=")[2].split()[0]) > 0.95


@pytest.mark.preloads("transformers")
def test_a_bad_csv_gets_one_message(shell, tiny_task):
    (shell.folder / "data.csv").write_text("text,label\napple,fruit\ncat,\n")
    assert "data.csv: line 3 has no label" in shell.potluck("launch", "--cpu", *tiny_task).error()


@pytest.mark.parametrize("kind", ["albert", "bert", "deberta-v2", "gpt2", "mpnet", "roberta", "t5"])
@pytest.mark.parametrize("script", ["finetune_text.py --train data.csv --test data.csv", "finetune_lm.py"])
def test_a_model_that_was_saved_without_its_tokenizer_is_refused(shell, monkeypatch, script, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained("bare")
    (shell.folder / "data.csv").write_text("text,label\napple,fruit\ncat,beast\n")
    name, *arguments = script.split()
    monkeypatch.setattr(sys, "argv", [name, *arguments, "--model", "bare"])
    with pytest.raises(SystemExit, match="--model bare has no tokenizer files"):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.preloads("transformers")
def test_finetuning_passes_the_check(shell, tiny_task):
    assert shell.potluck("check", "--cpu", *tiny_task).succeeds().out.startswith("OK: 4 step(s)")


@pytest.mark.parametrize("options", [("--strategy", "shard"), ("--strategy", "split", "--fused-loss")])
@pytest.mark.preloads("transformers")
def test_a_divided_language_model_learns_as_a_whole_one_does(shell, monkeypatch, options):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS["fruit"]]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)}).save_pretrained("tiny")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("tiny")
    (shell.folder / "text.txt").write_bytes(("apple pear plum\r\n" * 300).encode("utf-16"))
    script = EXAMPLES / "finetune_lm.py"
    command = script, "--model", "tiny", "--text", "text.txt", "--length", 8, "--lr", 0.01, "--steps", 8, "--out"
    shell.potluck("launch", "--cpu", "--virtual", 2, *options, *command, "divided").succeeds()
    monkeypatch.setattr(sys, "argv", [*map(str, command), "whole"])
    runpy.run_path(str(script), run_name="__main__")
    text = torch.tensor([[5, 6, 7, 5]])
    before, whole, divided = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(text, labels=text)
        for folder in ("tiny", "whole", "divided")
    )
    torch.testing.assert_close(divided.logits, whole.logits, atol=1e-3, rtol=0)
    assert divided.logits.dtype == torch.float32
    assert divided.loss < 0.7 * before.loss


@pytest.mark.parametrize("kind", ["albert", "bert", "distilbert", "roberta", "gpt2"])
def test_the_ready_mask_changes_no_result(kind):
    import finetune_text

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9, "pad_token_id": 0}
    model = transformers.AutoModelForSequenceClassification.from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    )
    ids = torch.tensor([[3, 4, 5, 6], [7, 8, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    ready = finetune_text.with_ready_mask(batch, model.eval())
    assert ready["attention_mask"].dim() == (2 if kind == "gpt2" else 4)
    torch.testing.assert_close(model(**ready).logits, model(**batch).logits, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("kind", "attention", "pooler"), [("albert", 3e-5, 1e-3), ("bert", 1e-4, 1e-4)])
def test_only_albert_has_slow_queries_and_keys_and_a_fast_pooler(kind, attention, pooler):
    import finetune_text

    config = transformers.AutoConfig.for_model(kind, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.AutoModelForSequenceClassification.from_config(config).double()
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = finetune_text.make_optimizer(model, 1e-4)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    # Adam's first step moves each value by its learning rate.
    rates = {"query": attention, "key": attention, "pooler": pooler, "classifier": 1e-3}
    for name, parameter in model.named_parameters():
        rate = next((rates[part] for part in name.split(".") if part in rates), 1e-4)
        assert (before[name] - parameter).mean().item() == pytest.approx(rate, rel=0.02), name


@pytest.mark.preloads("transformers")
def test_qlora_on_chats_resumes_on_two_devices(shell):
    divided_loops.write_base()
    tokenizer = unchanged_trainers.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} <eos> {% endfor %}"
    tokenizer.save_pretrained("base")
    chat = json.dumps({"messages": [{"role": "user", "content": "a b c"}, {"role": "assistant", "content": "d e"}]})
    (shell.folder / "chats.jsonl").write_bytes(f"{chat}\r\n\r\n{chat}\r\n".encode("utf-8-sig"))
    script = EXAMPLES / "qlora_chat.py", "chats.jsonl", "--model", "base", "--lr", 0.01, "--batch", 2
    shell.potluck("launch", "--cpu", "--stream-frozen", *script, "--steps", 2).succeeds()
    early = load_file("adapters/adapter_model.safetensors")
    split = "launch", "--cpu", "--virtual", 2, "--strategy", "split"
    shell.potluck(*split, *script, "--steps", 10, "--resume").succeeds()
    state = json.loads((shell.folder / "adapters/checkpoint-10/trainer_state.json").read_text())
    assert state["log_history"][-1]["loss"] < 2
    late = load_file("adapters/adapter_model.safetensors")
    assert late.keys() == early.keys() and not any(torch.equal(late[key], early[key]) for key in late)
    (shell.folder / "chats.jsonl").write_text(f'{chat}\n{{"text": "a"}}')
    assert "line 2 is no chat" in shell.potluck("launch", "--cpu", *script).fails().err
