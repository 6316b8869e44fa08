"""Other libraries' private names exist, do what Potluck takes them for, and are used nowhere but in utils/compat."""

import ast
import asyncio
import inspect
import io
import multiprocessing.spawn
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.processes import wait_until
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import potluck
from potluck.utils import network
from potluck.utils.compat import (
    accelerate_compat,
    lightning_compat,
    python_compat,
    torch_compat,
    tqdm_compat,
    transformers_compat,
    websockets_compat,
)

SOURCE = Path(potluck.__file__).parent
COMPAT = SOURCE / "utils" / "compat"
#: The standard library documents these.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_getframe", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_module_uses_a_private_name():
    trees = {path: ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py") if path.parent != COMPAT}
    allowed, used = DOCUMENTED | set(transformers_compat.TRAINER_MEMBERS), set()
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                allowed.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                allowed.add(node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                allowed.add(node.attr)
            elif isinstance(node, ast.Attribute):
                used.add((node.attr, path.name))
            elif isinstance(node, ast.ImportFrom):
                used.update((name, path.name) for name in [*node.module.split("."), *(a.name for a in node.names)])
    assert {(name, file) for name, file in used if is_private(name) and name not in allowed} == set()


def test_every_name_in_compat_is_tested_here():
    here = Path(__file__).read_text()
    for path in COMPAT.glob("*_compat.py"):
        functions = [node.name for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)]
        assert [name for name in functions if f"{path.stem}.{name}(" not in here] == []


def test_a_trainer_without_its_hook_skips_batches_as_it_is_told(monkeypatch):
    from transformers import trainer

    monkeypatch.delattr(trainer.Trainer, "get_resumed_dataloader", raising=False)
    with transformers_compat.skipping_batches_with(max):
        assert trainer.skip_first_batches is max
    assert trainer.skip_first_batches is not max


def test_a_loader_that_keeps_an_iterator():
    loader = DataLoader(range(2))
    assert not torch_compat.keeps_own_iterator(loader)
    loader.running = iter(loader)
    assert torch_compat.keeps_own_iterator(loader)


def test_accelerates_device_hooks():
    from accelerate import hooks

    layer, placing = nn.Linear(1, 1), hooks.AlignDevicesHook("cpu")
    assert accelerate_compat.device_hooks(layer) == []
    assert accelerate_compat.device_hooks(hooks.add_hook_to_module(layer, placing)) == [placing]
    assert placing in accelerate_compat.device_hooks(hooks.add_hook_to_module(layer, hooks.ModelHook(), append=True))


def test_fsdp_gives_an_unused_parameter_zeros(monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv(network.GLOO_INTERFACE, network.interface_with("127.0.0.1"))
    dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
    try:
        layer = nn.Linear(2, 2)
        layer.unused = nn.Parameter(torch.ones(2))
        torch_compat.reduce_unused_parameters(fully_shard(layer, mesh=dist.init_device_mesh("cpu", (1,))))
        layer(torch.ones(2)).sum().backward()
        assert layer.unused.grad.to_local().tolist() == [0, 0]
    finally:
        dist.destroy_process_group()


def test_torchs_tensors():
    tensor, sparse = torch.zeros(4), torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    users, view = torch_compat.storage_users(tensor), tensor[:2]
    assert torch_compat.storage_users(tensor) == users + 1
    assert torch_compat.is_view(view) and not torch_compat.is_view(tensor)
    assert torch_compat.is_view_of(view, tensor[1:]) and not torch_compat.is_view_of(view, tensor.clone())
    assert torch_compat.version_of(tensor) + 1 == torch_compat.version_of(tensor.add_(1))
    assert torch_compat.sparse_indices(sparse).tolist() == [[1, 1]]
    assert torch_compat.sparse_values(sparse).tolist() == [2, 3]
    assert torch_compat.can_swap_data(tensor, view) and not torch_compat.can_swap_data(tensor, sparse)
    assert all(hasattr(tensor, name) for name in torch_compat.AUTOGRAD_ATTRIBUTES)
    assert torch_compat.cpu_has_avx512_bf16() in (True, False)

    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    assert torch_compat.tensor_without_storage(Hollow, (3, 5)).shape == (3, 5)


def test_torchs_modules():
    class WithExtra(nn.BatchNorm1d):
        def get_extra_state(self):
            return 1

    norm = WithExtra(2)
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    assert isinstance(norm, torch_compat.BatchNorm) and isinstance(nn.Conv2d(1, 1, 1), torch_compat.Convolution)
    assert torch_compat.own_parameters(norm)["weight"] is norm.weight
    assert torch_compat.own_buffers(norm)["scratch"] is norm.scratch
    assert torch_compat.is_persistent(norm, "running_mean") and not torch_compat.is_persistent(norm, "scratch")
    assert torch_compat.is_compiled(torch.compile(norm)) and not torch_compat.is_compiled(norm)
    with pytest.raises(ValueError, match="expected 2D"):
        torch_compat.check_input_dim(norm, torch.ones(2))
    state = norm.state_dict()
    assert torch_compat.EXTRA_STATE in state
    assert torch_compat.state_metadata(state) == {"": {"version": 2}}
    torch_compat.set_state_metadata(state, {})
    assert torch_compat.state_metadata(state) == {}


def test_torchs_autograd_and_operators():
    number, seen = torch_compat.next_sequence_number(), []
    doubled = 2 * torch.ones(1, requires_grad=True)
    assert torch_compat.sequence_number_of(doubled.grad_fn) == number
    doubled.register_hook(lambda _: seen.extend([torch_compat.is_in_backward(), torch_compat.current_autograd_node()]))
    doubled.backward()
    assert seen == [True, doubled.grad_fn] and not torch_compat.is_in_backward()
    assert not torch_compat.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert torch_compat.has_saved_tensor_hooks()
    aten = torch.ops.aten
    assert torch_compat.is_mutable(aten.add_.Tensor) and not torch_compat.is_mutable(aten.add.Tensor)
    assert torch_compat.operator_returns(aten.view.default)[0].alias_info
    assert torch_compat.overload_packet(aten.add.Tensor) is aten.add
    assert hasattr(aten, torch_compat.CPU_ATTENTION) and hasattr(aten, f"{torch_compat.CPU_ATTENTION}_backward")


def test_torchs_loaders():
    assert torch_compat.num_samples_given(RandomSampler(range(3))) is None
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    list(loader)
    assert torch_compat.has_persistent_workers(loader)
    torch_compat.forget_workers(loader)
    assert not torch_compat.has_persistent_workers(loader)


def gloo_threads():
    threads = Path("/proc/self/task").iterdir()
    return [int(path.name) for path in threads if torch_compat.GLOO_THREAD in (path / "comm").read_text()]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface and threads")
def test_torchs_process_groups(monkeypatch):
    from torch.distributed.tensor import DeviceMesh, DTensor

    monkeypatch.setenv(network.GLOO_INTERFACE, network.interface_with("127.0.0.1"))
    dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
    try:
        started = torch_compat.collectives_started()
        dist.all_reduce(values := torch.ones(2))
        assert torch_compat.collectives_started() == started + 1
        assert [len(ranks) for ranks in torch_compat.ranks_of_each_group()] == [1]
        assert isinstance(torch_compat.default_store(), dist.Store)
        assert torch_compat.local_shard(DTensor.from_local(values, DeviceMesh("cpu", [0]))).tolist() == [1, 1]
        # Earlier builds give the threads no name, and only lose some speed.
        if has_names := torch.__version__ >= "2.13":
            # A thread names itself when it first runs, and a group of one rank does not wait for that.
            wait_until(gloo_threads, seconds=10)
        torch_compat.demote_gloo_threads()
        if has_names:
            assert set(map(os.sched_getscheduler, gloo_threads())) == {os.SCHED_BATCH}
    finally:
        dist.destroy_process_group()


def test_python(monkeypatch, capsys):
    assert "_inheriting = True" in inspect.getsource(multiprocessing.spawn)
    assert not python_compat.is_importing_for_spawn()
    Path("greeting.py").write_text("print(__name__)")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "argv", ["-m"])
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))
    python_compat.run_module_as_main("greeting")
    assert capsys.readouterr().out == "__main__\n"


def test_tqdm():
    from tqdm import tqdm

    with tqdm(total=1, file=io.StringIO()):
        assert tqdm_compat.has_visible_bar()


def test_websockets():
    from websockets.asyncio.client import connect
    from websockets.asyncio.server import serve

    async def eventually(condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0.01)

    async def send(connection):
        # Half of a frame's header; and later the rest, with more messages than the queue holds.
        connection.transport.write(b"\x82")
        await connection.recv()
        connection.transport.write(b"\x00" + b"\x82\x00" * 4)
        await connection.wait_closed()

    async def main():
        async with serve(send, "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{next(iter(server.sockets)).getsockname()[1]}"
            client = await connect(url, proxy=None, max_queue=1)
            await eventually(lambda: websockets_compat.holds_part_of_a_frame(client))
            assert not websockets_compat.has_paused_reading(client)
            await client.send(b"")
            await eventually(lambda: websockets_compat.has_paused_reading(client))
            client.transport.abort()

    asyncio.run(main())


def test_accelerate(monkeypatch):
    from accelerate import Accelerator, state

    for kind in (state.PartialState, state.AcceleratorState, state.GradientState):
        monkeypatch.setattr(kind, "_shared_state", {})
    plain, seen = state.AcceleratorState.__init__, []

    def start(*arguments, **options):
        seen.append(accelerate_compat.is_from_an_accelerator(options))
        plain(*arguments, **options)

    monkeypatch.setattr(state.AcceleratorState, "__init__", start)
    assert not accelerate_compat.is_initialised(state.PartialState)
    Accelerator(cpu=True)
    assert seen[0] and accelerate_compat.is_initialised(state.PartialState)
    accelerate_compat.set_ranks(state.PartialState, 2, 3)
    assert (state.PartialState().process_index, state.PartialState().num_processes) == (2, 3)


def test_transformers():
    import transformers
    from scenarios.with_trainer import arguments, classifier, labelled

    trainer = transformers.Trainer(classifier(), arguments(), train_dataset=labelled(4))
    trainer.train()
    assert [name for name in transformers_compat.TRAINER_MEMBERS if not hasattr(trainer, name)] == []
    transformers_compat.mark_logged(trainer)
    trainer.state.global_step += 2
    assert transformers_compat.steps_since_log(trainer) == 2
    assert transformers_compat.learning_rate(trainer) == trainer.optimizer.param_groups[0]["lr"]
    transformers_compat.add_to_total_loss(trainer, 1.0)
    trainer.args._n_gpu = 4
    assert trainer.args.n_gpu == 4
    transformers_compat.use_one_gpu(trainer.args)
    assert trainer.args.n_gpu == 1
    assert transformers_compat.has_model_for(transformers.AutoModelForCausalLM, transformers.LlamaConfig())


@pytest.mark.filterwarnings("ignore")
def test_lightning(monkeypatch):
    from scenarios.with_lightning import Net, batches, trainer_with

    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
    seen = []

    class Watched(Net):
        def training_step(self, batch):
            seen.append((lightning_compat.running_hook(self), lightning_compat.is_accumulating(self.trainer)))
            return super().training_step(batch)

    trainer = trainer_with(lambda: "auto", max_epochs=1, accumulate_grad_batches=2)
    assert trainer._accelerator_connector.use_distributed_sampler
    assert trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor
    lightning_compat.keep_samplers(trainer)
    lightning_compat.stop_polling_for_sigterm(trainer)
    trainer.fit(Watched(), batches(8, 4))
    assert seen == [("training_step", True), ("training_step", False)]
    assert lightning_compat.moved_to_the_device(trainer.lightning_module, [torch.ones(1)])[0].item() == 1
    assert "fit_loop" in lightning_compat.loops_state(trainer)
    connector = lightning_compat.checkpoint_connector(trainer)
    torch.save(connector.dump_checkpoint(), "saved.ckpt")
    connector.resume_start("saved.ckpt")
    assert lightning_compat.loaded_checkpoint(trainer)["global_step"] == 1


def test_keras(shell):
    """In a process of its own, since TensorFlow and these patches cannot be undone."""
    source = """
        import inspect, keras, numpy as np
        from keras.src.backend.torch import trainer
        from potluck.utils.compat import keras_compat

        own = getattr(trainer, "TorchTrainer", None) or trainer.Trainer
        if "distributed" in inspect.getsource(trainer).lower():
            assert own._initialize_ddp and own.get_metrics_result is not own.__base__.get_metrics_result
        keras_compat.keep_torch_backend_local()
        assert own.get_metrics_result is own.__base__.get_metrics_result
        assert keras_compat.loss_module().scale_loss_for_distribution
        assert keras_compat.loss_module().unscale_loss_for_distribution
        clipped, epochs, data = [], [], np.ones((2, 2, 1), "float32")
        keras_compat.wrap_clipping(lambda clip: lambda *arguments: clipped.append(1) or clip(*arguments))
        model = keras.Sequential([norm := keras.layers.BatchNormalization()])
        model.compile("sgd", "mse", run_eagerly=True)
        keras_compat.build(model, tuple(data))
        assert model.optimizer.built and norm in keras_compat.all_layers(model)
        assert len(keras_compat.own_untrained_variables(norm)) == 2
        keras_compat.set_initial_epoch(model, 2)
        keras_compat.replace_epoch_logs(model, lambda logs: epochs.append(1) or keras_compat.epoch_logs(model, logs))
        assert model.fit(*data, epochs=3, verbose=0).epoch == [2] and clipped and epochs
    """
    shell.python(shell.script(source)).succeeds()


def test_drop_last_as_a_subclass_was_given_it():
    import transformers

    class Base(transformers.TrainingArguments):
        pass

    transformers_compat.remember_drop_last(Base)
    for given in (False, True):
        arguments = Base("out", dataloader_drop_last=given, use_cpu=True)
        arguments.dataloader_drop_last = True
        assert transformers_compat.drop_last_as_given(arguments) is given


def test_a_modules_hooks():
    layer, other = nn.Linear(1, 1), nn.Linear(1, 1)
    assert not torch_compat.has_hooks(layer)
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    other.register_full_backward_hook(max)
    assert [list(table.values()) for table in torch_compat.forward_hooks(layer)] == [[min], [max]]
    assert torch_compat.has_hooks(layer) and torch_compat.has_hooks(other)


def test_which_weights_from_pretrained_has_set():
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained("base")
    assert all(transformers_compat.was_loaded(p) for p in transformers.AutoModel.from_pretrained("base").parameters())
    assert not transformers_compat.was_loaded(nn.Linear(1, 1).weight)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_modules_device_and_given_loader():
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model, loader = Model(), DataLoader(range(2))
    model.weight = nn.Parameter(torch.ones(1))
    (trainer := lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True)).fit(model, loader)
    assert lightning_compat.given_training_loaders(trainer) == [loader]
    lightning_compat.set_device(model, torch.device("meta"))
    assert (model.device.type, model.weight.device.type) == ("meta", "cpu")
