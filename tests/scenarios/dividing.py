"""Scripts for models that are divided, or short of memory. Each must give what it gives as plain PyTorch."""

import torch
from support.plain import Plain
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from scenarios.parts import batches, fit, sgd, squared_error


def llama(vocabulary=40):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    # Llama's own norm and loss round to fp32, which would hide all smaller errors.
    for layer in [*model.model.layers, model.model]:
        for name in [name for name, _ in layer.named_children() if name.endswith("norm")]:
            setattr(layer, name, nn.RMSNorm(8, eps=1e-3))
    model.loss_function = next_token_loss
    return model


def gpt2():
    import transformers

    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=3, n_head=2, **still))
    model.loss_function = next_token_loss
    return model


def next_token_loss(logits, labels, vocab_size, **_):
    return nn.functional.cross_entropy(logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].reshape(-1))


def texts(size=6):
    """Each share is padded to its own length. The last batch has one text, and a text of one token has no loss."""
    generator = torch.Generator().manual_seed(0)
    data = [torch.randint(1, 40, (length,), generator=generator) for length in [5, 9, 3, 1, 1, 1, 7, 2, 8, 4, 6, 3, 5]]
    return DataLoader(data, size, collate_fn=padded)


def padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def language_model(run, model, size=6, epochs=1, optimizer=None):
    model, optimizer, loader = run.prepare(model, optimizer or sgd(model), texts(size))
    norms = []
    for _ in run.epochs(epochs):
        for batch in loader:
            run.backward(model(**batch).loss, count=(batch["labels"][:, 1:] >= 0).sum())
            norm = run.clip_grad_norm_(model.parameters(), 1.0)
            norms += [norm] * run.stepped
            optimizer.step()
            model.zero_grad()
    return run.state_dict(model), norms


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 7, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(28, 5), nn.Tanh(), nn.Linear(5, 2)),
    )


def pictures():
    return DataLoader(TensorDataset(torch.randn(11, 3, 8, 8), torch.randn(11, 2)), 5, shuffle=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.spare = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(self.norm(x)).tanh(), None


class Tangled(nn.Module):
    """Skip connections, work between the layers, loose and unused weights, and a tied weight used by hand."""

    def __init__(self):
        super().__init__()
        self.scale, self.offset = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(4))
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        first = x = self.stem(x) + self.offset
        total = torch.zeros_like(x)
        for block in self.blocks:
            x = x * self.scale
            x += block(x * 1)[0]
            total += x
        top = (total + first).sort(dim=1).values
        return (top @ self.stem.weight.T / 9)[:, :2]


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))


def tied_llama(Run):
    weights, norms = language_model(Run(), llama())
    assert weights["lm_head.weight"].data_ptr() == weights["model.embed_tokens.weight"].data_ptr()
    return weights, norms


def gpt2_with_its_own_checkpointing(Run):
    model = gpt2()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return language_model(Run(), model)


def sequential_cnn(Run):
    return fit(Run(), cnn(), pictures())


def tangled_model_with_recomputed_batch_norm(Run):
    return fit(Run(activation_checkpointing=True), Tangled(), batches(15, 6, shuffle=True))


def all_savers_at_once(Run):
    savers = {"activation_checkpointing": True, "offload_optimizer": True, "fused_loss": True, "micro_batches": 2}
    return language_model(Run(accumulate=2, **savers), llama(4100), size=8 if Run is Plain else 4)


def lora(Run):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return language_model(Run(activation_checkpointing=True), peft.get_peft_model(llama(), config))


def wide_logits_used_by_the_script(Run):
    run, model = Run(), nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 4096))
    fit(run, model, batches(9, 4), lambda model, batch: model(batch[0]).logsumexp(1).mean(), epochs=1)
    with torch.inference_mode():
        return [run.gather((model(x).argmax(1), model(x))) for x, _ in run.prepare(batches(5, 4))]


def case_19_optimizer_built_and_prepared_before_the_model(Run):
    run, model, loose = Run(), mlp(), nn.Parameter(torch.ones(2))
    parameters = [*model.parameters(), loose]
    optimizer = run.prepare(torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.5))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model, loader, scheduler = run.prepare(model, batches(10, 4), scheduler)
    losses = []
    for x, y in loader:
        loss = (model(x) * loose - y).square().mean()
        model.zero_grad()
        loose.grad = None
        run.backward(loss)
        losses.append((run.mean(loss), run.clip_grad_norm_(parameters, 0.5)))
        optimizer.step()
        scheduler.step()
    return run.state_dict(model), loose.detach(), losses


def case_20_parts_with_norms_3_and_4(Run):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(1, 2, bias=False), nn.Linear(1, 2, bias=False)

        def forward(self, x):
            return 3 * self.first(x)[:, 0] + 4 * self.second(x)[:, 1]

    run = Run()
    model, loader = run.prepare(Halves(), DataLoader(torch.ones(4, 1), 4))
    before, optimizer = run.state_dict(model)["first.weight"].clone(), torch.optim.SGD(model.parameters(), lr=1)
    for x in loader:
        run.backward(model(x).mean())
        assert run.clip_grad_norm_(model.parameters(), 1.0) == 5
        optimizer.step()
    moved = before - run.state_dict(model)["first.weight"]
    assert abs(moved[0] - 3 / 5) < 1e-6
    return moved


def gan_of_two_models(Run):
    run, maker, judge = Run(), nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 4)), mlp()
    maker, judge, makers, judges, loader = run.prepare(maker, judge, sgd(maker), sgd(judge), batches(9, 4))
    for real, noise in loader:
        fake = maker(noise)
        judges.zero_grad()
        run.backward((judge(real) - judge(fake.detach())).square().mean())
        judges.step()
        makers.zero_grad()
        run.backward(judge(fake).square().mean())
        makers.step()
    return run.state_dict(maker), run.state_dict(judge)


def checkpoints_move_between_strategies(Run):
    """Each start takes up what another strategy saved, in the middle of an accumulated step."""

    def start(run, size, stop=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 100), nn.Tanh(), nn.Linear(100, 101), nn.Tanh(), nn.Linear(101, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01)
        model, optimizer, loader = run.prepare(model, optimizer, batches(24, size))
        if stop != 3 and Run is not Plain:
            run.load(folder)
        seen = 0
        for _ in run.epochs(3):
            for batch in loader:
                run.backward(squared_error(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                if (seen := seen + 1) == stop:
                    return run.save(folder)
        return run.state_dict(model)

    if Run is Plain:
        return start(Run(), 8)
    folder = f"saved-{Run.keywords['strategy']}"
    other = "shard" if Run.keywords["strategy"] == "split" else "split"
    start(Run(accumulate=2), 4, stop=3)
    start(Run(accumulate=2, strategy=other, offload_optimizer=True), 4, stop=4)
    start(Run(accumulate=2, strategy="replicate", replicas=None), 4, stop=2)
    return start(Run(accumulate=2), 4)


def saving_between_micro_batches(Run):
    run, model = Run(micro_batches=3), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(21, 7, shuffle=True))
    scheduler = run.prepare(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(loader) / 2))

    def train(saves):
        for _ in run.epochs(2):
            for batch in loader:
                run.backward(squared_error(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                if saves and run.step == 1 and not run.stepped:
                    run.save(f"pieces-{Run.keywords['strategy']}")

    train(saves=Run is not Plain)
    if Run is not Plain:
        run.load(f"pieces-{Run.keywords['strategy']}")
        assert run.step == 2
        train(saves=False)
        assert run.step == 6
    with torch.no_grad():
        return run.state_dict(model), [run.gather(model(x)) for x, _ in loader]


def optimizer_state_on_the_cpu(Run):
    run, model = Run(offload_optimizer=True), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01)
    weights = fit(run, model, batches(9, 4), optimizer=optimizer)
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    assert moments and all(type(moment) is torch.Tensor and moment.is_cpu for moment in moments)
    return weights


def packed_sequences_and_evaluation_first(Run):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(40, 3), nn.Linear(3, 1)
            self.layers = nn.ModuleList([nn.GRU(3, 3), nn.GRU(3, 3)])

        def forward(self, input_ids, attention_mask, **_):
            x = nn.utils.rnn.pack_padded_sequence(self.embed(input_ids), attention_mask.sum(1), True, False)
            for layer in self.layers:
                x, last = layer(x)
            return self.head(last[0])

    run, model = Run(), Tagger()
    model, loader = run.prepare(model, texts())
    with torch.inference_mode():
        before = [run.gather(model(**batch)) for batch in loader]
    return before, fit(run, model, loader, lambda model, batch: model(**batch).square().mean(), epochs=1)
